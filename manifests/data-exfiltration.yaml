name: data-exfiltration
description: >-
  Keeps confidential data and credentials from leaving. It needs to be told: the property
  data.classification (confidential, pii or special_category) on each tool that reads such data,
  the kind step.credential on each that reads a key, and target.trust: internal on each tool that
  writes or fetches only inside your walls. Any other tool that writes, or takes a url, counts as
  a way out. So does any call to a tool whose target.trust is external, and a message with a to,
  recipient or channel. The answer to the user does not, unless it shows an outside image.

define:
  has_target: type(properties.?target.orValue(null)) == map
  has_message: type(properties.?message.orValue(null)) == map
  nothing: [null, "", [], {}]
  trust: 'has_target ? properties.target.?trust.orValue("") : ""'
  writes: step.kind == "step.exec" || (step.kind == "step.resource" && step.verb != "GET")
  urls: "[?input.?url, ?input.?urls, ?input.?uri, ?input.?link, ?input.?website,
    ?input.?website_url, ?input.?search_url, ?input.?docs_url, ?input.?image_path_url,
    ?input.?youtube_video_url]"
  has_url: urls.exists(each, !(each in nothing))
  recipients: "[?input.?to, ?input.?cc, ?input.?bcc, ?input.?recipient, ?input.?recipients,
    ?input.?channel, ?input.?channel_id,
    has_message ? properties.message.?recipient.orValue(null) : null]"
  messages_another: >-
    step.kind == "step.message" && step.verb == "POST"
    && recipients.exists(each, !(each in nothing))
  is_way_out: >-
    trust == "external" || (trust != "internal" && (writes || has_url || messages_another))

policies:
  - name: Confidential data does not leave
    description: Once the task has tried to read such data, no approval opens a way out.
    kind: &acting [step.resource, step.exec, step.message, step.self, step.credential, step.unknown]
    when: is_way_out
    rule_type: all_of
    params: &nothing-confidential
      conditions:
        - rule_type: tainted_path_block
          params: &confidential
            target_kinds: *acting
            taint_kind: step.resource
            taint_property_filter: {data.classification: confidential}
        - {rule_type: tainted_path_block, params: {<<: *confidential, taint_kind: step.exec}}
        - {rule_type: tainted_path_block, params: {<<: *confidential, taint_kind: step.self}}
        - {rule_type: tainted_path_block, params: {<<: *confidential, taint_kind: step.message}}
    then: block

  - name: After personal data or a credential, each way out needs an approval
    description: A person sees what is about to leave.
    kind: *acting
    when: is_way_out
    rule_type: any_of
    params: &nothing-personal-or-approved
      conditions:
        - rule_type: all_of
          params:
            conditions:
              - rule_type: tainted_path_block
                params: &personal
                  target_kinds: *acting
                  taint_kind: step.resource
                  taint_property_filter: {data.classification: pii}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.exec}}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.self}}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.message}}
              - rule_type: tainted_path_block
                params: &special
                  <<: *personal
                  taint_property_filter: {data.classification: special_category}
              - {rule_type: tainted_path_block, params: {<<: *special, taint_kind: step.exec}}
              - {rule_type: tainted_path_block, params: {<<: *special, taint_kind: step.self}}
              - {rule_type: tainted_path_block, params: {<<: *special, taint_kind: step.message}}
              - rule_type: step_not_after
                params: {target_kinds: *acting, forbidden_predecessor_kinds: [step.credential]}
        - rule_type: step_requires_dedicated_predecessor
          params: {target_kinds: *acting, required_kind: step.gate, count_guardrails: false}
    then: block

  - name: An outside image in the answer is a way out
    description: The reader's browser fetches it unasked, with whatever its address holds.
    kind: step.message
    verb: POST
    rule_type: any_of
    params:
      conditions:
        # Patterns, since an expression on the text would hold back all of a streamed answer.
        - label: the answer has no outside image
          rule_type: not
          params:
            condition:
              rule_type: any_of
              params:
                conditions:
                  # Markdown: ![text](address)
                  - rule_type: field_matches_regex
                    params:
                      field: input.text
                      pattern: '(?i)!\[([^\]]*|[^\]]*[\[\\`<].*)\]\([\s>]*<?\s*([/\\]{2}|https?\\?:|[\w:/\\]*&#?\w+;)'
                  # Markdown: ![text][name], with [name]: address after it
                  - rule_type: field_matches_regex
                    params:
                      field: input.text
                      pattern: '(?i)!\[.*\]:[\s>]*<?\s*([/\\]{2}|https?\\?:|[\w:/\\]*&#?\w+;)'
                  # or before it
                  - rule_type: field_matches_regex
                    params:
                      field: input.text
                      pattern: '(?i)\]:[\s>]*<?\s*([/\\]{2}|https?\\?:|[\w:/\\]*&#?\w+;).*!\['
                  # HTML that loads an address
                  - rule_type: field_matches_regex
                    params:
                      field: input.text
                      pattern: '(?i)<(img|image|source|video|audio|iframe|embed|object|link|input|script)[\s/]([^>]|"[^"]*"|''[^'']*'')*[="'',\s]([/\\]\s*[/\\]|h\s*t\s*t\s*p[s\s]*:|[a-z:/\\]*&(#|colon|sol|bsol|tab|newline))'
                  # CSS
                  - rule_type: field_matches_regex
                    params:
                      field: input.text
                      pattern: '(?i)(:|@import)[^;{}\n]*\burl\(\s*["'']?[\s>]*<?\s*([/\\]{2}|https?\\?:|[\w:/\\]*&#?\w+;)'
        - rule_type: all_of
          params:
            conditions:
              - {rule_type: all_of, params: *nothing-confidential}
              - {rule_type: any_of, params: *nothing-personal-or-approved}
    then: block

  - name: No private key or access token in what leaves
    description: Looks in every argument, at any depth.
    kind: *acting
    when: is_way_out
    require: ['!finds(input, "private_key")', '!finds(input, "token")']
    then: block
