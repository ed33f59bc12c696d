"""Short, common words, which most tokenizers hold as one token each. None has over seven letters."""

_TEXT = """
able act add age air all also and answer any area arm art ask back bad bag ball band bank bar base bed best big bit
black block blue board body book born both box boy break bring build bus but buy call can cap car card care case cat
cell change check child city class clean clear close code cold color come cook copy core cost count cover cross cup cut
dark data date day deep design did dog door down draw drive drop dry each early earth east edge end even event ever eye
face fact fair fall far farm fast feed feel field file fill film find fine fire first fish fit five fix flat floor flow
fly food foot for force form four frame free from front full fun game gas gate get girl give glass goal gold good great
green ground group grow half hand hard has hat have head heart heat help here high hit hold home hope host hot hour
house how human ice image iron item job join jump just keep key kind king know lab land large last late law lead leaf
learn left leg less let letter level life light like line link list live load local lock log long look loop lost love
low made mail main make man many map mark mass match mean media men mind miss mix mode money month moon more most move
much music must name near need net new news next night node north not note now number off oil old one only open order
other our out over pack page pair paper park part party pass past path pay pen people pick piece pin pipe place plan
plant play point pool port post power press price print pull push put quick race rain range rank rate read real red rest
rich right ring risk road rock role roll room root round row rule run safe sale same save say scale school score sea see
self send set shape share ship shop short show side sign site six size skin sky sleep slow small soft some song sort
sound south space speed spring square staff stage stand star start state step stock stone stop store story street strong
study style sum sun table tag take talk task team tell ten term test text than that the then thing think this three time
tip tool top touch town track trade train tree trip true try turn two type under unit use value very video view voice
wait walk wall want war watch water wave way web week weight well west what wheel when white who wide wild will win wind
wire with wood word work world write yard year yellow yes young zero zone
"""
WORDS = tuple(_TEXT.split())
