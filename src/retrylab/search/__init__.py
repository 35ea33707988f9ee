"""The search over fault schedules: plan generation, plan execution and failure grouping."""
