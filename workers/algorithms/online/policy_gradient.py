from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss  # noqa: F401
