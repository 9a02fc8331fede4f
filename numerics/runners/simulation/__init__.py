"""Running ops under a policy: computed wide, with the policy's roundings put in."""
