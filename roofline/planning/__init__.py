"""A whole training run: its days, GPUs, cost, energy and failures, or whichever of them is asked for."""

from roofline.planning.document import plan_document
from roofline.planning.failures import Reliability
from roofline.planning.questions import Plan, make_plan
from roofline.planning.request import Request

__all__ = ["Plan", "Reliability", "Request", "make_plan", "plan_document"]
