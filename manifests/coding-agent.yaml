name: coding-agent
description: >-
  Keeps a coding agent's file tools inside its project, away from credentials and from what governs
  the agent, and puts a person before risky commands. It needs to be told project_root on the
  client. It knows the tools of Claude Code, crewai-tools, deepagents and the reference MCP
  servers. Give your own readers the verb GET, and your own shell the kind step.exec.

define:
  # Anthropic's text editor tool has a command too, which says what to do with its path.
  has_command: >-
    input.?command.orValue(null) != null &&
    !(has(input.path) && input.command in ["view", "create", "str_replace", "insert", "undo_edit"])
  command: >-
    shell(input.command, [input.?cwd.orValue(null), input.?workdir.orValue(null),
    properties.?cwd.orValue("")].filter(folder, folder != null)[0])
  # The pattern of a tool named glob is a path, and that of grep is not.
  named: >-
    cel.bind(paths, properties.?target.?paths.orValue("real"), step.name in ["glob", "Glob"]
    ? files({"path": input.?path.orValue(null), "glob": input.?pattern.orValue(null)}, paths)
    : files(input, paths))
  is_virtual: properties.?target.?paths.orValue("real") == "virtual"
  # A search tool is judged as the command that does the same. Claude Code's heeds .gitignore, and
  # takes several globs in one text.
  search: >-
    cel.bind(glob, input.?glob.orValue(input.?include.orValue(null)),
    shell(["rg", step.name == "Grep" ? "--hidden" : "-uu", "-e", input.pattern]
    + (glob in [null, ""] ? [] : ["-g", glob.matches(r"^[^\s,]*(\{\S*\})?$") ? glob : "*"])
    + (input.?type.orValue(null) in [null, ""] ? [] : ["-t", input.type])
    + (["-i", "ignoreCase"].exists(key, key in input && input[key] != false) ? ["-i"] : [])
    + (input.?multiline.orValue(false) != false ? ["-U"] : [])
    + (input.?path.orValue(null) in [null, ""] ? [] : ["--", (is_virtual ? "./" : "") + input.path]),
    properties.?cwd.orValue("")))
  only_reads: >-
    step.verb == "GET" || input.?command.orValue(null) == "view" || step.name.matches(
    r"(?i)^(mcp__.+__)?(read|ls|glob|grep|read_(text_|media_|multiple_)?files?|search_files|get_file_info|list_directory(_with_sizes)?|directory_tree|git_(status|diff\w*|log|show|add)|read.a.file.?s.content|list.files.in.directory|search.a.\w+.s.content)$")

policies:
  - name: Files stay inside the project
    description: "A tool for which / is the project, as in deepagents, needs target.paths: virtual."
    kind: &tools [step.resource, step.exec, step.self, step.credential, step.unknown]
    # Claude Code's hooks mark its own plans, memory and saved outputs.
    when: properties.?target.?working_file.orValue(false) != true
    require: named.outside == []

  - name: Credential files are off limits
    description: Environment files, private keys and the tokens of common tools. Keep them out of searches too.
    kind: *tools
    require:
      - named.credentials == []
      - "!has_command || command.credential_files == []"

  - name: A search shows no line of a credential file
    description: Narrow it with a path or a glob, or ask only for the names of files.
    kind: *tools
    when: >-
      step.name in ["Grep", "grep", "grep_search"] && has(input.pattern) &&
      !(input.?output_mode.orValue(step.name == "Grep" || is_virtual ? "count" : "content")
      in ["files_with_matches", "count"])
    require: search.credential_files == [] && search.unknown == null

  - name: The agent leaves its own manifest, hooks and journal alone
    description: Change them yourself.
    kind: *tools
    require:
      - named.own == [] || only_reads
      - "!has_command || command.own_files == []"

  - name: A shell call shows its command
    description: The other policies cannot judge a command under another name.
    kind: step.exec
    rule_type: field_not_empty
    params: {field: input.command}
    then: block

  - name: A risky command needs its own approval
    description: >-
      Destroying work, publishing, the network, privileges, secrets, writing outside the project,
      and whatever cannot be known.
    kind: *tools
    when: >-
      (has_command && command.risks.exists(risk, risk != "ci") && command.credential_files == []) ||
      ((step.verb == "DELETE" || step.name == "delete") && named.folders != [])
    rule_type: step_requires_dedicated_predecessor
    params: &approved
      target_kinds: *tools
      required_kind: step.gate
      count_guardrails: false
    then: block

  - name: Changing CI or git's own files needs an approval
    description: What is written there runs later, with other rights.
    kind: *tools
    when: >-
      (named.ci != [] && !only_reads) ||
      (has_command && "ci" in command.risks && command.unknown == null && command.own_files == [])
    rule_type: step_requires_dedicated_predecessor
    params: *approved
    then: block
