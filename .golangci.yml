version: "2"
linters:
  default: standard
  enable: [depguard, errorlint, misspell, revive, unconvert]
  exclusions:
    presets: [std-error-handling]
  settings:
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,*testing.B,testing.TB"}]
        - name: error-strings
        - name: indent-error-flow
        - name: var-naming
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
