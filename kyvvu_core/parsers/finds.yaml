# What finds() looks for. A manifest adds to these under `parsers: {finds: ...}`.
# Patterns are RE2, each under a name of your choice.

tokens:
  1password: '\bops_eyJ[A-Za-z0-9+/_-]{100}'
  anthropic: 'sk-ant-[a-z]{2,8}[0-9]{2}-[A-Za-z0-9_-]{20}'
  atlassian: 'ATATT3[A-Za-z0-9_=-]{100}'
  aws_key_id: '(AKIA|ASIA|ABIA|ACCA)[0-9A-Z]{16}\b|AKIA[0-9A-Z]{16}'
  aws_secret: '(?i:aws_?secret_?(access_?)?key)["'' ]*[:=]["'' ]*[A-Za-z0-9/+]{40}'
  aws_bedrock: '\bABSK[A-Za-z0-9+/]{100}'
  azure_storage: '(AccountKey|SharedAccessKey)=[A-Za-z0-9+/]{43}'
  azure_entra: '[A-Za-z0-9_~.]{3}[0-9]Q~[A-Za-z0-9_~.-]{31}'
  databricks: '\bdapi[0-9a-f]{32}'
  digitalocean: 'do[por]_v1_[0-9a-f]{64}'
  docker: 'dckr_(pat|oat)_[A-Za-z0-9_-]{27}'
  doppler: '\bdp\.(pt|st|sa|ct)\.[A-Za-z0-9._-]{40}'
  github: 'gh[pousr]_[A-Za-z0-9]{36}|ghs_[0-9]+_[A-Za-z0-9._-]{36}'
  github_fine_grained: 'github_pat_[A-Za-z0-9]{22}[A-Za-z0-9_]{14}'
  gitlab: '\bgl(pat|dt|rt|cbt|ptt|oas|soat|agent|ft|imt)-[A-Za-z0-9_-]{20}'
  google_api: 'AIza[A-Za-z0-9_-]{35}'
  google_oauth: '\bya29\.[A-Za-z0-9._-]{30}|GOCSPX-[A-Za-z0-9_-]{28}'
  grafana: '\bglsa_[A-Za-z0-9]{32}_[0-9a-f]{8}|\bglc_[A-Za-z0-9+/]{32}'
  groq: '\bgsk_[A-Za-z0-9]{48}'
  hugging_face: '\bhf_[A-Za-z0-9]{34}'
  json_web_token: 'eyJ[A-Za-z0-9_-]{10,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{16}'
  langsmith: 'lsv2_(pt|sk)_[0-9a-f]{32}'
  linear: 'lin_api_[A-Za-z0-9]{40}'
  notion: '\bntn_[A-Za-z0-9]{40}'
  npm: '\bnpm_[A-Za-z0-9]{36}'
  openai: '\bsk-(proj|svcacct|admin)-[A-Za-z0-9_-]{20}|\bsk-[A-Za-z0-9]{32}'
  openrouter: 'sk-or-v1-[0-9a-f]{64}'
  perplexity: '\bpplx-[A-Za-z0-9]{48}'
  pinecone: '\bpcsk_[A-Za-z0-9_]{50}'
  postman: 'PMAK-[0-9a-f]{24}-[0-9a-f]{34}'
  pypi: 'pypi-Ag[A-Za-z0-9_-]{50}'
  replicate: '\br8_[A-Za-z0-9]{37}'
  rubygems: 'rubygems_[0-9a-f]{48}'
  sendgrid: '\bSG\.[A-Za-z0-9_-]{22}\.[A-Za-z0-9_-]{43}'
  sentry: 'sntry[su]_[A-Za-z0-9+/=_]{60}'
  shopify: 'shp(at|ca|pa|ss)_[0-9a-fA-F]{32}'
  slack: 'xox[abceprs]-[A-Za-z0-9-]{10}|xapp-[0-9]-[A-Za-z0-9-]{20}'
  square: 'sq0(atp|csp)-[A-Za-z0-9_-]{22}'
  stripe: '\b[sr]k_(live|test)_[A-Za-z0-9]{20}|\bwhsec_[A-Za-z0-9+/]{32}'
  supabase: '\bsbp_[0-9a-f]{40}|\bsb_secret_[A-Za-z0-9_-]{30}'
  tailscale: 'tskey-[a-z]+-[A-Za-z0-9]+-[A-Za-z0-9]{20}'
  tavily: '\btvly-((dev|prod)-)?[A-Za-z0-9]{32}'
  telegram: '[0-9]{8}:AA[A-Za-z0-9_-]{33}'
  terraform: '\.atlasv1\.[A-Za-z0-9_=-]{60}'
  twilio: '\bSK[0-9a-f]{32}\b'
  vault: '\bhv[sbr]\.[A-Za-z0-9_-]{24}'
  xai: '\bxai-[A-Za-z0-9]{80}'

private_keys:
  pem: '-----BEGIN [A-Z0-9 ]*PRIVATE KEY|---- BEGIN SSH2 ENCRYPTED PRIVATE KEY'
  openssh_without_header: 'b3BlbnNzaC1rZXktdjEA'
  pem_in_base64: 'LS0tLS1CRUdJTiB(QUklWQVRFIEtFW|SU0EgUFJJVkFURSBLRV|FQyBQUklWQVRFIEtFW|PUEVOU1NIIFBSSVZBVEUgS0VZ)'
  putty: 'PuTTY-User-Key-File-[0-9]:'
  age: 'AGE-SECRET-KEY-1[0-9A-Z]{58}'

# The numbers that each network issues, as a pattern for all the digits.
cards:
  visa: '4(\d{12}|\d{15}|\d{18})'
  mastercard: '(5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}'
  american_express: '3[47]\d{13}'
  discover: '(6011|64[4-9]\d|65\d\d)\d{12}(\d{3})?'
  diners_club: '3(0[0-5]|[689]\d)\d{11}(\d\d)?'
  jcb: '35(2[89]|[3-8]\d)\d{12}(\d{3})?'
  unionpay: '(62|81)\d{14,17}'
  maestro: '(5018|5020|5038|5893|6304|6759|676[1-3])\d{12,15}'
  mir: '220[0-4]\d{12}'
  rupay: '(60\d|508)\d{13}'

iban_lengths:
  {
    AD: 24, AE: 23, AL: 28, AT: 20, AZ: 28, BA: 20, BE: 16, BG: 22, BH: 22, BI: 27, BR: 29, BY: 28,
    CH: 21, CR: 22, CY: 28, CZ: 24, DE: 22, DJ: 27, DK: 18, DO: 28, EE: 20, EG: 29, ES: 24, FI: 18,
    FK: 18, FO: 18, FR: 27, GB: 22, GE: 22, GI: 23, GL: 18, GR: 27, GT: 28, HN: 28, HR: 21, HU: 28,
    IE: 22, IL: 23, IQ: 23, IS: 26, IT: 27, JO: 30, KW: 30, KZ: 20, LB: 28, LC: 32, LI: 21, LT: 20,
    LU: 20, LV: 21, LY: 25, MC: 27, MD: 24, ME: 22, MK: 19, MN: 20, MR: 27, MT: 31, MU: 30, NI: 28,
    NL: 18, NO: 15, OM: 23, PK: 24, PL: 28, PS: 29, PT: 25, QA: 29, RO: 24, RS: 22, RU: 33, SA: 24,
    SC: 31, SD: 18, SE: 24, SI: 19, SK: 24, SM: 27, SO: 23, ST: 25, SV: 28, TL: 23, TN: 24, TR: 26,
    UA: 29, VA: 22, VG: 24, XK: 20, YE: 30,
  }
