"""What clients ask the controller, and what it answers, in JSON. Every request is safe to send twice."""
# ruff: noqa: F403, F405

from benchfleet_proto.api.base import *
from benchfleet_proto.api.deleting import *
from benchfleet_proto.api.events import *
from benchfleet_proto.api.experiments import *
from benchfleet_proto.api.fleet import *
from benchfleet_proto.api.jobs import *
from benchfleet_proto.api.overview import *

QuickRequest = (
    Submit
    | OpenExperiment
    | FindExperiment
    | SubmitTrial
    | AskRoom
    | GiveUpLaunches
    | EndExperiment
    | ChangeJobs
    | KnownImports
    | Import
    | Resolve
    | ListJobs
    | Unfinished
    | Cancel
    | ListNodes
    | SetDrained
    | ForgetNode
    | ExpectGpus
    | GetStatus
    | GetOverview
    | ListSweeps
    | FindSweep
    | ListSubmissions
)
DeletionRequest = PlanDeletion | Delete | AskDeletions
AnyRequest = (
    QuickRequest
    | DeletionRequest
    | ReserveFiles
    | Glob
    | GetUsage
    | Retry
    | Reparse
    | Accept
    | ListAcceptances
    | GetScript
)
