version: "2"
linters:
  default: standard
  enable: [depguard, errorlint, misspell, revive, unconvert]
  exclusions:
    presets: [std-error-handling]
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    # Imports point down the list in docs/architecture.md, and heavy clients stay
    # in their own packages.
    depguard:
      rules:
        fs:
          files: ["**/fs/**", "!$test"]
          deny:
            - {pkg: github.com/ckpt/ckpt/trainstatus, desc: fs knows only bytes}
            - {pkg: github.com/ckpt/ckpt/role, desc: fs knows only bytes}
        checkpoint:
          files: ["**/fs/**", "**/trainstatus/**", "**/role/**", "!$test"]
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint, desc: imports point down}
        tensor:
          files: ["**/fs/**", "**/trainstatus/**", "**/role/**", "**/checkpoint/**", "!$test"]
          deny:
            - {pkg: github.com/ckpt/ckpt/tensor, desc: imports point down}
        ps:
          files: ["**/fs/**", "**/trainstatus/**", "**/role/**", "**/checkpoint/**", "**/tensor/**", "!$test"]
          deny:
            - {pkg: github.com/ckpt/ckpt/ps, desc: imports point down}
        gpu:
          files: ["!**/gpu/**", "!**/examples/**", "!$test"]
          deny:
            - {pkg: github.com/ckpt/ckpt/gpu, desc: imports point down}
        purego:
          files: ["!**/gpu/cuda/**"]
          deny:
            - {pkg: github.com/ebitengine/purego, desc: it would make the ckpt binary dynamic}
        light-core:
          files: ["**/fs/*.go", "**/trainstatus/**", "**/role/**", "**/checkpoint/**", "**/tensor/**", "**/ps/*.go", "!$test"]
          deny:
            - {pkg: gocloud.dev, desc: local users must not link it}
            - {pkg: github.com/aws, desc: local users must not link it}
            - {pkg: github.com/colinmarc/hdfs, desc: local users must not link it}
            - {pkg: google.golang.org/grpc, desc: local users must not link it}
            - {pkg: github.com/ckpt/ckpt/fs/, desc: drivers are the program's choice}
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
