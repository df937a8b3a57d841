"""The kinds of stored message, as entries of the failed list name them."""

from typing import Literal

# Says what sort of message an entry of the failed list holds.
Kind = Literal[
    "message",  # for every receiver of its type, found by key
    "event",  # the same, but published by a process that knew of no receiver: none is fine
    "share",  # one saga's copy of a message, which waits while it is unstarted, paused or aborting
    "reply",  # for the saga with that id, and for plain handlers
    "timeout",  # fires the timeout whose trigger id is the message id
    "outcome",  # how a called task ended
    "control",  # this package's own notice to one saga, such as that its parent has aborted
    "request",  # an operator's change to a timeout, from the queue <endpoint>.SagaTimeouts
    "unreadable",  # broker input that could not be parsed, kept for the failed list
    "outgoing",  # a task or message that the broker refused or lost, kept for the failed list
]
