"""From a policy and conversations to labelled decision points."""
