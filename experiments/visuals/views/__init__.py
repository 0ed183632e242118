"""What each command shows, chosen from its JSON document alone."""

from experiments.visuals.views import book, explain, plan, sweep, validate

VIEWS = {"sweep": sweep.view, "explain": explain.view, "book": book.view, "plan": plan.view, "validate": validate.view}
