"""The recipe, the planner, the head solver and the one fine-tuning loop."""
