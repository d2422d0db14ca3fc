"""Updates the policy, and any critic, from graded groups."""
