version: "2"
linters:
  default: standard
  enable: [depguard, errorlint, misspell, revive, unconvert]
  exclusions:
    presets: [std-error-handling]
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    # Imports point down the list in docs/architecture.md. A pkg is a prefix, unless it
    # ends in $.
    depguard:
      rules:
        # The public packages, from the bottom up.
        fs:
          files:
            - "${config-path}/fs/**"
            - "!$test"
          deny:
            - {pkg: github.com/ckpt/ckpt/trainstatus, desc: fs knows only bytes}
            - {pkg: github.com/ckpt/ckpt/role, desc: fs knows only bytes}
        below-checkpoint:
          files:
            - "${config-path}/{fs,trainstatus,health,role}/**"
            - "!$test"
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint, desc: imports point down}
        below-tensor:
          files:
            - "${config-path}/{fs,trainstatus,health,role,checkpoint}/**"
            - "!$test"
          deny:
            - {pkg: github.com/ckpt/ckpt/tensor, desc: imports point down}
        below-ps:
          files:
            - "${config-path}/{fs,trainstatus,health,role,checkpoint,tensor}/**"
            - "!$test"
          deny:
            - {pkg: github.com/ckpt/ckpt/ps, desc: imports point down}
        below-gpu:
          files:
            - "!${config-path}/{gpu,examples}/**"
            - "!$test"
          deny:
            - {pkg: github.com/ckpt/ckpt/gpu, desc: imports point down}

        # The machinery under checkpoint, from the bottom up.
        checkpoint-internal:
          files:
            - "${config-path}/checkpoint/internal/**"
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint$, desc: checkpoint uses its machinery and not the reverse}
        format:
          files:
            - "${config-path}/checkpoint/internal/format/**"
            - "!$test"
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/, desc: format imports none of its siblings}
        ledger:
          list-mode: lax
          files: ["${config-path}/checkpoint/internal/ledger/**", "!$test"]
          allow:
            - github.com/ckpt/ckpt/checkpoint/internal/foreign
            - github.com/ckpt/ckpt/checkpoint/internal/format
            - github.com/ckpt/ckpt/checkpoint/internal/atomicfs
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/, desc: imports point down}
        chunk:
          list-mode: lax
          files: ["${config-path}/checkpoint/internal/chunk/**", "!$test"]
          allow:
            - github.com/ckpt/ckpt/checkpoint/internal/format
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/, desc: imports point down}
        localdir:
          list-mode: lax
          files: ["${config-path}/checkpoint/internal/localdir/**", "!$test"]
          allow:
            - github.com/ckpt/ckpt/checkpoint/internal/format
            - github.com/ckpt/ckpt/checkpoint/internal/chunk
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/, desc: imports point down}
        collective:
          list-mode: lax
          files: ["${config-path}/checkpoint/internal/collective/**", "!$test"]
          allow:
            - github.com/ckpt/ckpt/checkpoint/internal/format
            - github.com/ckpt/ckpt/checkpoint/internal/atomicfs
            - github.com/ckpt/ckpt/checkpoint/internal/ledger
            - github.com/ckpt/ckpt/checkpoint/internal/peer
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/, desc: imports point down}
        cache:
          list-mode: lax
          files: ["${config-path}/checkpoint/internal/cache/**", "!$test"]
          allow:
            - github.com/ckpt/ckpt/checkpoint/internal/format
            - github.com/ckpt/ckpt/checkpoint/internal/atomicfs
            - github.com/ckpt/ckpt/checkpoint/internal/ledger
            - github.com/ckpt/ckpt/checkpoint/internal/chunk
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/, desc: imports point down}
        tiers:
          files: ["${config-path}/checkpoint/internal/**", "!${config-path}/checkpoint/internal/upload/**", "!$test"]
          deny:
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/upload, desc: only checkpoint knows which tiers there are}
            - {pkg: github.com/ckpt/ckpt/checkpoint/internal/cache, desc: only its own tier uses the cache}

        # The top-level internal folder.
        leaf-libraries:
          list-mode: lax
          files:
            - "${config-path}/internal/**"
            - "!${config-path}/internal/{testing,host,journal,rehearse,tableformat,finite}/**"
          allow:
            - github.com/ckpt/ckpt/internal/
          deny:
            - {pkg: github.com/ckpt/ckpt/, desc: a leaf library imports only other leaf libraries}
        test-rigs:
          files:
            - "!${config-path}/internal/testing/**"
            - "!${config-path}/**/internal/*test/**"
            - "!$test"
          deny:
            - {pkg: github.com/ckpt/ckpt/internal/testing, desc: only tests and rigs import a test rig}
            - {pkg: github.com/ckpt/ckpt/gpu/internal/cachetest, desc: only tests and rigs import a test rig}
            - {pkg: github.com/ckpt/ckpt/ps/internal/jobtest, desc: only tests and rigs import a test rig}

        # Heavy dependencies stay in their own packages.
        purego:
          files:
            - "!${config-path}/gpu/cuda/**"
          deny:
            - {pkg: github.com/ebitengine/purego, desc: it would make the ckpt binary dynamic}
        light-core:
          files:
            - "${config-path}/{fs,ps}/*.go"
            - "${config-path}/{trainstatus,health,role,checkpoint,tensor,internal,dataset,ps/internal/tiered}/**"
            - "!${config-path}/{internal/testing,internal/host,internal/rehearse,internal/rpc,checkpoint/prom}/**"
            - "!$test"
          deny:
            - {pkg: gocloud.dev, desc: local users must not link it}
            - {pkg: github.com/aws, desc: local users must not link it}
            - {pkg: github.com/colinmarc/hdfs, desc: local users must not link it}
            - {pkg: github.com/prometheus, desc: local users must not link it}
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
