name: coding-agent
description: >-
  Keeps a coding agent's file tools inside its project, and puts a person before risky commands.
  It needs to be told: project_root on the client, and the kind step.exec on the shell tool. It
  reads the arguments path, file_path and command. Patterns catch mistakes, and a shell can
  disguise any command, so this is no sandbox.
policies:
  - name: Files stay inside the project
    rule_type: all_of
    params:
      conditions:
        - {rule_type: path_within_root, params: {field: input.path}}
        - {rule_type: path_within_root, params: {field: input.file_path}}
    then: block

  - name: Credential files are off limits
    description: Environment files, private keys and the tokens of common tools.
    rule_type: not
    params:
      condition:
        rule_type: any_of
        params:
          conditions:
            - rule_type: field_matches_regex
              params:
                field: input.path
                pattern: &credentials '(?i)(^|[/\s"''=<>@:(`])(\.env(\.(local|test|dev|development|staging|prod|production))*|\.ssh|\.aws|\.netrc|\.npmrc|\.pypirc|\.git-credentials|id_(rsa|ecdsa|ed25519))($|[/\s"'';|&)*<>`])'
            - {rule_type: field_matches_regex, params: {field: input.file_path, pattern: *credentials}}
            - {rule_type: field_matches_regex, params: {field: input.command, pattern: *credentials}}
    then: block

  - name: A shell call shows its command
    description: The other policies cannot judge a command under another name.
    kind: step.exec
    rule_type: field_not_empty
    params: {field: input.command}
    then: block

  - name: A risky command needs its own approval
    description: Deleting trees, discarding work, publishing, raising privileges and the network.
    rule_type: any_of
    params:
      conditions:
        - rule_type: not
          params:
            condition:
              rule_type: field_matches_regex
              params:
                field: input.command
                pattern: '\brm\s([^;|&]*\s)?(-[a-zA-Z]*[rR]|--recursive)|\bgit\s([^;|&]*\s)?(push|clean|reset\s[^;|&]*--hard)\b|\b(npm|cargo|uv|poetry)\s+publish|\btwine\s+upload|(^|[\s;|&(/`"''])(sudo|curl|wget|ssh|scp|nc|dd|mkfs[.\w]*)\s'
        - &approved
          rule_type: step_requires_dedicated_predecessor
          params:
            target_kinds: [step.exec, step.resource]
            required_kind: step.gate
            count_guardrails: false
    then: block

  - name: Changing CI or git's own files needs an approval
    description: What is written there runs later, with other rights.
    rule_type: any_of
    params:
      conditions:
        - {rule_type: current_is, params: {kind: step.resource, verb: GET}}
        - rule_type: not
          params:
            condition:
              rule_type: any_of
              params:
                conditions:
                  - rule_type: field_matches_regex
                    params: {field: input.path, pattern: &ci '(?i)(^|/)(\.git|\.github|\.gitlab-ci\.yml)($|/)'}
                  - {rule_type: field_matches_regex, params: {field: input.file_path, pattern: *ci}}
                  - rule_type: field_matches_regex
                    params:
                      field: input.command
                      pattern: '(?i)(>|\b(tee|cp|mv|ln|rm|sed\s+-i)\b)([^;|&]*[\s/"''])?(\.git|\.github|\.gitlab-ci\.yml)($|[/\s"''])'
        - *approved
    then: block
