- id: numerics-policy-check
  name: numerics policy check
  description: Check that precision policies are valid.
  entry: numerics policy check
  language: python
  files: (^|/)(numerics[^/]*|[^/]*policy|policies/[^/]+)\.toml$
  require_serial: true

# pre-commit installs a python hook with all its dependencies, torch among them. This one installs nothing.
- id: numerics-policy-check-system
  name: numerics policy check
  description: The same, with the numerics command that is already on the PATH.
  entry: numerics policy check
  language: system
  files: (^|/)(numerics[^/]*|[^/]*policy|policies/[^/]+)\.toml$
  require_serial: true
