#!/bin/sh
# Stands in for `python3 probe.py STAGE`. Files in $STAGED say what is wrong with which node, such as `slow-n2`.
stage=$2 speed=100 wrong=0
[ -e "$STAGED/bare-$BENCHFLEET_NODE" ] && echo "ModuleNotFoundError: No module named 'torch'" && exit 1
[ -e "$STAGED/wrong-$BENCHFLEET_NODE" ] && wrong=3
for node in $(echo "${BENCHFLEET_NODES:-$BENCHFLEET_NODE}" | tr , ' '); do
    [ -e "$STAGED/slow-$node" ] && speed=40
    [ "$stage" = network ] && [ -e "$STAGED/slow-network-$node" ] && speed=40
    rm "$STAGED/slow-once-$node" 2>/dev/null && speed=40
done
echo "::metric ready 1"
if [ "$stage" = gpu ]; then
    for gpu in $(echo "$BENCHFLEET_GPUS" | tr , ' '); do
        echo "::metric matmul $speed TFLOP/s gpu=$gpu"
        echo "::metric wrong_values $((gpu == 1 ? wrong : 0)) gpu=$gpu"
    done
else
    echo "::metric all_reduce $speed GB/s"
    echo "::metric wrong_values 0"
fi
