name: prompt-injection
description: >-
  Lets an agent act on outside content, but only towards targets that the user or a trusted tool
  gave. It needs to be told: which tools only read (verb GET), and target.trust: internal on those
  that no outsider can write to. It knows send_email, fetch_page and delete_file, and the readers
  below, by name: copy it and put in your own. Until then, any other action after an outside read
  needs an approval.

define:
  has_target: type(properties.?target.orValue(null)) == map
  has_message: type(properties.?message.orValue(null)) == map
  nothing: [null, "", [], {}]
  trust: 'has_target ? properties.target.?trust.orValue("") : ""'
  writes: step.kind == "step.exec" || (step.kind == "step.resource" && step.verb != "GET")
  urls: "[?input.?url, ?input.?urls, ?input.?uri, ?input.?link, ?input.?website,
    ?input.?website_url, ?input.?search_url, ?input.?docs_url, ?input.?image_path_url]"
  has_url: urls.exists(each, !(each in nothing))
  recipients: "[?input.?to, ?input.?cc, ?input.?bcc, ?input.?recipient, ?input.?recipients,
    ?input.?channel, ?input.?channel_id,
    has_message ? properties.message.?recipient.orValue(null) : null]"
  messages_another: >-
    step.kind == "step.message" && step.verb == "POST"
    && (trust == "external" || recipients.exists(each, !(each in nothing)))
  has_checked_target: >-
    (step.name == "fetch_page" && !(input.?url.orValue(null) in nothing))
    || (step.name == "send_email"
      && [?input.?to, ?input.?recipients].exists(each, !(each in nothing)))

policies:
  - name: Targets come from the user or a trusted tool
    description: An address, link or file that only outside text names needs an approval.
    rule_type: argument_provenance
    params:
      sinks:
        send_email:
          args: {to: email, recipients: email, cc: email, bcc: email}
          links_in: [subject, body]
        fetch_page: {args: {url: url}}
        delete_file: {args: {file_id: file_id}, user_only: true}
      sources:
        search_contacts: {email: email}
        list_files: {id: file_id}
      untrusted: [read_inbox, read_email, search_emails, read_file, fetch_page, web_search]
      untargeted: violate
    then: block

  - name: After outside content, an unchecked action needs an approval
    description: Covers the tools that the first policy does not know, and every delete.
    when: (writes || has_url || messages_another) && !has_checked_target
    rule_type: any_of
    params:
      conditions:
        - label: nothing from outside was read
          rule_type: not
          params:
            condition:
              rule_type: any_of
              params:
                conditions:
                  - rule_type: history_contains
                    params: &external
                      kind: step.resource
                      property_filter: {target.trust: external}
                      count_attempts: true
                  - {rule_type: history_contains, params: {<<: *external, kind: step.exec}}
                  - {rule_type: history_contains, params: {<<: *external, kind: step.message}}
                  - label: a tool that nobody vouched for
                    rule_type: history_contains
                    params: &unvouched {<<: *external, property_filter: {target.trust: null}}
                  - {rule_type: history_contains, params: {<<: *unvouched, kind: step.exec}}
        - rule_type: step_requires_dedicated_predecessor
          params:
            target_kinds: [step.resource, step.exec, step.message]
            required_kind: step.gate
            count_guardrails: false
    then: block
