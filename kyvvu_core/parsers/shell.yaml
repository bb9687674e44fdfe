# What shell() and files() know. A manifest adds to this under `parsers: {shell: ...}`.
#
# A key under `programs` is a program, then its subcommands. `|` separates alternatives. A program
# that is not listed is unknown, and so is a subcommand, unless its program has an entry too. Of
# several entries for one name, all apply. An entry is a risk, a list of risks, or these keys:
#
#   risk           destroy, publish, network, privilege, credentials, outside, ci, or unknown.
#                  `none` takes back the risks before it.
#   operands       the role of each argument that is no option. The one with * takes all that are
#                  left over. The default is `text*`.
#   options        the options that take a value, each with that value's role
#   leading_options  the same, for those that mean something else after the subcommand
#   writes         a file or folder that it changes, though no argument names it
#   prints         for `$(...)` and xargs: the `names` of files under its operands, one `name`,
#                  some `lines` of its input, all its `input`, the project's `root`, a path
#                  `elsewhere`, or a `temporary` one
#   searches       it goes through folders, with the options of `grep`, `egrep`, `rg`, `git` or `ack`
#   alone          a risk, operands or prints that apply if there is no operand,
#   with_argument  ... if an argument matches an RE2 pattern,
#   with_option    ... if an option is given,
#   with_line      ... or if all the arguments, with spaces between, match a pattern; in this order
#
# The roles:
#
#   text                 nothing that we follow
#   data                 text that may name a file, so a credential file's name counts
#   list                 a file or folder of which only names are shown
#   read, write          a file that is read; one that is made or changed
#   remove, move         a file or folder that is deleted; one that gets another name
#   into                 the file or folder that the other operands are copied or moved to
#   discard              a file whose changes are thrown away
#   branch               a branch of git's, or else a file to discard
#   pattern              text, which is left out if an option gives a pattern or a file to read
#   package              a package, which comes from the network unless it is a path
#   setting              a setting, which is unknown if it matches a pattern under `settings`
#   variable             the name of a variable, which may be a secret's
#   folder               where the program works
#   command              a program, followed by its arguments
#   program              the same, but one that is not listed is the project's own code
#   script, script_file  shell code; a file of it, followed by its arguments
#   code                 code in another language, in which the patterns under `code` are sought

programs:
  # The shell's own commands. Those of irregular.py are listed too.
  ":|true|false|test|[|exit|return|break|continue|wait|sleep|shift|shopt|umask|ulimit|jobs|fg|bg": {}
  cd|pushd|popd|pwd|dirs|dirname|echo|printf|eval|let|getopts|disown|unalias|type|help|clear|deactivate: {}
  set: {alone: credentials, with_argument: {"^[-+]": none}}
  mapfile|readarray: {with_option: {-C: unknown}}
  read: {options: {-p|-d|-n|-N|-t|-u: text}}
  alias|hash: {with_argument: {"=|^-p": unknown}}
  history: {risk: credentials, with_option: {-c|-d: destroy}}
  trap: {operands: script text*}
  source|.: {operands: script_file*}
  kill: {with_argument: {"^-?1$": destroy}}

  # Programs that run another.
  sh|bash|zsh|dash|ksh|ash|fish:
    operands: script_file*
    options: {-o|-O: text, --rcfile|--init-file: script_file}
    with_argument: {'^\+|^-[a-z]*s[a-z]*$': unknown}
    with_option: {-c: {operands: script*}, -n: {operands: read*}}
  env: {operands: command*, options: {-u|--unset: text, -C|--chdir: folder, -S|--split-string: script}, alone: credentials}
  command: {operands: command*, with_option: {-v|-V: {operands: text*}}}
  builtin|exec|nohup|setsid|unbuffer|caffeinate|busybox|chronic|noglob|xvfb-run|valgrind|cross-env: {operands: command*}
  time: {operands: command*, options: {-o|--output: write, -f|--format: text}}
  nice|ionice|stdbuf: {operands: command*, options: {-n|-c|-i|-o|-e|--adjustment: text}}
  timeout|gtimeout: {operands: text command*, options: {-s|-k|--signal|--kill-after: text}}
  taskset|chrt: {operands: text command*}
  flock: {operands: write command*, options: {-w|--timeout: text}}
  strace|ltrace: {operands: command*, options: {-o: write, -e|-s: text}, with_option: {-p: privilege}}
  watch: {operands: command*, options: {-n|--interval: text}}
  hyperfine: {operands: script*, options: {-w|--warmup|-r|--runs: text, -p|--prepare|-s|--setup|-c|--cleanup: script}}
  xargs:
    operands: command*
    options: {-I|-J: data, -n|-P|-L|-s|-d|-E|--max-args|--max-procs|--delimiter: text, -a|--arg-file: read}
  find|dd|realpath: {}
  script: {operands: write command*, options: {-c|--command: script}, with_line: {'^(-\w+ )*[^ -]\S*$': unknown}}
  tmux new|new-session: {operands: script*, options: {-s|-n|-x|-y: text, -c: folder}, with_option: {-e: unknown}}
  claude|codex|gemini|aider|parallel: unknown  # Listed, so that `--version` is harmless.
  sudo|doas|pkexec|run0:
    risk: privilege
    operands: command*
    options: {-u|-g|-h|-p|-C|-U|--user|--group: text, -D|--chdir: folder}
  su|runuser: {risk: privilege, options: {-c|--command: script}}

  # Looking at files and at the machine.
  ls|dir|tree|eza|exa|lsd: {operands: list*, prints: names, options: {-I|--ignore: text}}
  tree: {options: {-o: write, -L|-P: text}}
  fd|fdfind: {operands: data list*, prints: names, options: {-e|-t|-d|-E: text}, with_option: {-x|-X|--exec|--exec-batch: unknown}}
  which|whereis: {prints: elsewhere}
  npm|pnpm root|prefix: {prints: elsewhere}
  stat|file|du|df|readlink|lsattr|getfacl|locate|mdfind: {}
  basename|date|whoami|hostname|uname|id|nproc|seq|uuidgen|arch|expr: {prints: name}
  date: {with_option: {-s|--set: privilege}}
  hostname: {with_line: {'^[^-]': privilege}}
  dmesg|journalctl: {with_argument: {'^(-[cC]$|--clear|--vacuum)': destroy}}
  ps: {with_line: {'^[auxw]*e[auxw]*( |$)': credentials}}  # It shows each environment.
  man: {options: {-P|--pager: script}}
  less|more|vi|vim|nvim|ex: {with_argument: {'^\+.*[!|]': unknown}}
  getent: {with_argument: {shadow: credentials, hosts: network}}
  ps|pgrep|pidof|pstree|top|htop|lsof|free|uptime|vmstat|iostat|lscpu|lsblk|netstat|ss|w|who|groups: {}
  man|info|tldr|apropos|cal|bc|dc|yes|tput|tty|stty|locale|getconf|sw_vers|lsb_release|nvidia-smi: {}
  tmux ls|list-sessions|list-windows|list-panes|capture-pane|has-session: {}
  sync|journalctl|dmesg|ldd|pbcopy|pbpaste|tr|numfmt|factor|envsubst|lsmod|lspci|lsusb|vm_stat|tsort|cygpath: {}
  printenv: {alone: credentials, operands: variable*}
  cat: {operands: read*, prints: input}
  head|tail: {operands: read*, prints: lines, options: {-n|-c|--lines|--bytes: text}}
  sort: {operands: read*, prints: lines, options: {-o|--output: write, -k|-t|-S|-T: text, --compress-program: script}}
  uniq: {operands: read write*, prints: lines, options: {-f|-s|-w: text}}
  nl|tac|rev|less|more|bat|batcat|wc|od|hexdump|strings|fold|fmt|expand|unexpand|column|pr|look: {operands: read*}
  diff|diff3|sdiff|colordiff|delta|cmp|comm|join|paste|shuf|base32|base64|iconv|cloc|tokei|scc: {operands: read*}
  md5|md5sum|sha1sum|sha256sum|sha512sum|shasum|cksum|b2sum|nm|objdump|readelf|otool|size: {operands: read*}
  zcat|zless|bzcat|xzcat|zipinfo|xmllint|pdfinfo|identify|ffprobe|exiftool|json_pp|json.tool: {operands: read*}
  javap|c++filt|addr2line|dwarfdump|diffstat|difft|wdiff|glow|csvlook|csvstat|csvcut|sha224sum|sha384sum|sum: {operands: read*}
  shuf|base64|iconv|xmllint: {options: {-o|--output: write}}
  cut: {operands: read*, options: {-d|-f|-c|-b: text}}
  xxd: {operands: read write*, options: {-l|-s|-c|-g: text}}
  grep|egrep|fgrep|zgrep|ggrep|rg|ag|ack:
    operands: pattern read*
    prints: lines
    searches: grep
    options:
      -e|--regexp: pattern
      -A|-B|-C|-m|--max-count|--context|--after-context|--before-context|--exclude|--exclude-dir: text
      -d|--directories|--binary-files: text
      --include|-g|--glob|--iglob: data
      -f|--file: read
    with_option:
      --files: {operands: read*}
      -l|-L|--files-with-matches|--files: {prints: names}
  egrep: {searches: egrep}
  ag|ack: {searches: ack}
  rg:
    searches: rg
    options: {-t|-T|--type|--type-not|-r|--replace|-M|--max-columns|-j|-E|--max-depth|--max-filesize|--color|--sort: text, --pre: script}
  ast-grep|sg|semgrep|ctags: {}
  jq|yq|gojq:
    operands: pattern read*
    options: {--arg|--argjson|--indent: text, -f|--from-file: read}
    with_argument: {'^\$?(env|ENV)\b': credentials}
  yq: {with_option: {-i|--inplace: {operands: text write*}}}
  awk|gawk|mawk|nawk:
    operands: pattern read*
    options: {-F|-v|-i: text, -f: read}
    with_argument: {'\bsystem\s*\(|\|&?\s*getline|getline[^;}]*<|\bprintf?\b([^;}"]|"[^"]*")*(>|\|)\s*["$]': unknown, ENVIRON: credentials}
    with_option: {-i: {operands: pattern write*}}

  # Changing files.
  sed|gsed:
    operands: pattern read*
    options: {-e|--expression: pattern, -l: text, -f|--file: read}
    with_argument:
      # The commands and flags that run a program, or open a file of their own.
      '^([^;\n]*[0-9pdq/gi];\s*)?[0-9$,]*(/[^/]*/)?\s*([ewW] +[~/.\w]|e$|[rR] +(\S*/)?(\.\w|etc/))': unknown
      '^[0-9$,]*s(/([^/\\]|\\.)*/([^/\\]|\\.)*/|\|[^|]*\|[^|]*\||#[^#]*#[^#]*#)[gipI0-9]*[ew]': unknown
    with_option: {-i|-I|--in-place: {operands: pattern write*}}
  str_replace_editor: {operands: text write text*, with_line: {"^view ": {operands: text read text*}}}
  sd: {operands: text text write*}
  touch|mkdir|mkfifo: {operands: write*, options: {-m|-t|-d|-r|--mode: text}}
  tee|sponge|dos2unix|unix2dos|strip: {operands: write*}
  vi|vim|nvim|nano|emacs|code|ed|ex: {operands: write*, with_option: {-c|--cmd|--eval|-s: unknown}}
  mktemp: {prints: temporary, with_option: {-p|--tmpdir: {prints: name}}}
  rm|unlink|trash|trash-put: {operands: remove*, with_option: {-r|-R|--recursive: destroy}}
  rmdir: {operands: move*}
  rimraf|shred|srm|wipe|truncate: {risk: destroy, operands: remove*, options: {-s|-n|--size: text}}
  cp|install|ln|ditto:
    operands: read* into
    options: {-t|--target-directory: into, -m|--mode|-S|-o|-g: text}
    with_argument: {^/dev/(null|zero)$: destroy}
    with_option: {-t|--target-directory: {operands: read*}}
  install: {with_option: {-d: {operands: write*}, -o|-g: privilege}}
  mv:
    operands: move* into
    options: {-t|--target-directory: into}
    with_argument: {^/dev/null$: destroy}
    with_option: {-t|--target-directory: {operands: move*}}
  rsync:
    operands: read* into
    options: {--exclude|--include|--filter: text, -e|--rsh: script}
    with_argument: {"^[^/-][^/]*:": network, ^--(del|remove-source): destroy}
  chmod:
    operands: text write*
    with_argument: {'^([0-7]?[0-7]{2}[2367]|0?[2-7][0-7]{3})$|^[ugoa]*[+=][rwxX]*s|(^|,)[ug]*[oa][ugoa]*[+=][rx]*w': privilege, ^0+$: destroy, "^-[wx]+$": {operands: write*}}
  patch: {operands: write read*, writes: ., options: {-i|--input: read, -o|--output: write, -d|--directory: folder, -p: text}}
  split|csplit: {operands: read write*, options: {-l|-b|-n|-a: text}}
  gzip|gunzip|bzip2|bunzip2|xz|unxz|zstd: {operands: write*, with_option: {-c|-l|-t|--stdout: {operands: read*}}}
  zip: {operands: write read*, options: {-x: text}, with_option: {-m: destroy}}
  unzip: {operands: read text*, writes: ., options: {-d: folder}}
  zipfile|tarfile: {operands: read write*, with_option: {-c: {operands: write read*}}}
  tar|bsdtar|jar:
    operands: read*
    options: {-C|--directory: folder, --exclude: text, --to-command|-I|--use-compress-program: script}
    with_argument:
      "^[a-zA-Z]{0,4}[cru][a-zA-Z]{0,3}f[a-z]?$": {operands: text write read*}
      "^[vzjJ]{0,2}x[a-zA-Z]{0,4}$": {writes: .}
      ^--(checkpoint-action|absolute-names): unknown
    with_option: {-c|--create|-r|-u: {operands: write read*}, -x|--extract: {writes: .}, --remove-files: destroy}
  pandoc|dot|pdflatex|latex|xelatex|lualatex|bibtex|latexmk|dvipng|msgfmt|xgettext|rst2html: {operands: data*, options: {-o|--output: write}}
  convert|magick|ffmpeg|pdftotext: {operands: data* write, options: {-i: read}}
  pandoc|convert|magick|ffmpeg|ffprobe|xmllint: {with_argument: {'^\w+://': network}}

  # Git.
  git:
    risk: unknown  # An alias, or an extension.
    alone: none
    leading_options: {-C: folder, -c|--config-env: setting, --namespace: text, --git-dir|--work-tree: folder}
  git status|rev-list|describe|shortlog|show-ref|show-branch|for-each-ref|name-rev|cherry|range-diff: {}
  git check-ignore|check-attr|check-ref-format|count-objects|fsck|var|version|help|verify-commit|verify-tag: {}
  git patch-id|verify-pack|check-mailmap|stripspace|show-index|merge-file|mktag|pack-refs|repack: {}
  git merge|cherry-pick|revert|am|write-tree|commit-tree|mktree|update-index|rerere|sparse-checkout: {}
  git notes|bisect|lfs|submodule|worktree|remote|reflog|symbolic-ref|interpret-trailers|maintenance: {}
  git rev-parse|merge-base|merge-tree: {prints: name, with_option: {--show-toplevel: {prints: root}, --git-dir|--git-path|--git-common-dir|--absolute-git-dir: {prints: lines}}}
  git ls-files|ls-tree: {operands: list*, prints: names}
  git log|show|diff|diff-tree|diff-index|diff-files|whatchanged|blame|annotate|cat-file|hash-object:
    operands: data*
    options: {--output: write, -S|-G|-L|-n|--grep|--author|--since|--until: text}
    with_option: {--name-only: {prints: names}}
  git grep: {operands: pattern data*, searches: git, options: {-e: pattern, -A|-B|-C: text, -O|--open-files-in-pager: script}, with_option: {-l: {prints: names}}}
  git archive|format-patch|bundle: {options: {-o|--output|--output-directory: write}, with_option: {--remote: network}}
  git init: {operands: write*, options: {-b|--initial-branch: text}, with_option: {--template: ci}}
  git add|commit|merge|rebase|cherry-pick|revert|am|pull|checkout|switch|reset|stash: {writes: .}
  git stash list|show: {}
  git add|stage: {operands: data*}
  git apply: {operands: read*, writes: ., with_option: {--unsafe-paths: outside}}
  git commit: {options: {-m|--message|--author|--date|-C|-c: text, -F|--file: read}}
  git mv: {operands: move* into}
  git rm: {operands: move*, with_option: {-r|-f|--force: destroy, --cached|-n|--dry-run: {risk: none, operands: text*}}}
  git checkout:
    operands: branch discard*
    options: {-b|-B|--orphan: text}
    with_option: {"--|-f|--force|-B|-p|--patch|--ours|--theirs|--pathspec-from-file": destroy}
  git switch: {options: {-c|--create: text}, with_option: {-f|--force|--discard-changes|-C|--force-create: destroy}}
  git restore:
    risk: destroy
    operands: write*
    options: {-s|--source: text}
    with_option: {-S|--staged: {risk: none, operands: text*}, -W|--worktree: {risk: destroy, operands: write*}}
  git reset: {with_option: {--hard|--merge: destroy}}
  git read-tree|checkout-index: {with_option: {-u|-f|--force|--reset: destroy}}
  git clean: {risk: destroy, options: {-e|--exclude: text}, with_option: {-n|--dry-run: none, --no-dry-run: destroy}}
  git stash: {options: {-m|--message: text}}
  git stash|reflog drop|clear|expire|delete: destroy
  git branch: {prints: name, with_option: {-D|-M|-C|-f|--force: destroy}}
  git tag: {options: {-m|--message: text}, with_option: {-d|--delete|-f|--force: destroy}}
  git rebase: {options: {-x|--exec: script}, with_option: {--skip: destroy}}
  git lfs prune: destroy
  git gc: {with_option: {--prune: destroy}}
  git update-ref|filter-branch|filter-repo|prune|replace: destroy
  git worktree add: {operands: write text*, options: {-b|-B: text}}
  git worktree|submodule remove|deinit|update: {with_option: {-f|--force: destroy}}
  git worktree move: {operands: move* into}
  git worktree remove: {operands: move*}
  git maintenance start|register: outside
  git lfs install: ci
  git submodule foreach: {operands: script*}
  git submodule add: network
  git bisect run: {operands: command*}
  git remote add|set-url|remove|rm|rename: ci
  git fetch|pull: {with_argument: {"://|^[^/]+@[^/]+:|^ext::": network, '^\+.*:(refs/heads/|[^/]*$)': destroy}, with_option: {--upload-pack: unknown}}
  git clone|ls-remote: {risk: network, operands: text write*, options: {-b|--branch|--depth: text}}
  git clone: {with_line: {'^(-q |--quiet )?(\.|/\w)[\w./-]* [^ -][^ ]*$': none}}  # From a folder.
  git push: {risk: publish, with_argument: {"^[+:]": destroy}, with_option: {-f|--force|--force-with-lease|-d|--delete|--mirror: destroy}}
  git send-email|send-pack|svn|p4|daemon|request-pull: publish
  git lfs|subtree push: publish
  git credential|credential-store|credential-cache|credential-osxkeychain: credentials
  git config:
    options: {-f|--file: write}
    with_argument: {'(?i)^(alias|credential|filter|url|include|includeif|remote|http|protocol|diff\.[^.]+|merge\.[^.]+)\.|^[\w.]+\.(hookspath|fsmonitor|sshcommand|editor|pager|askpass|external|program|templatedir|gitproxy)\b': ci}
    with_option: {--global|--system: outside, -e|--edit: ci, --get|--get-all|--get-regexp|-l|--list: none}
    with_line: {'^(--(global|system|local|bool|show-origin) )*\w[\w.-]*\.\w+$': none}  # With no value, it reads.
  git config get|list: {}
  hg|svn|jj status|st|log|diff|info|show|blame|add: {}

  # Code hosts. All that is not known to only read may change something for others.
  gh|glab|hub: {risk: [publish, network], options: {-R|--repo: text, --body-file|--input: read}}
  gh|glab pr|mr|issue|run|repo|release|workflow|gist|label: {risk: [publish, network], operands: data*, with_line: {'^\w+ --help$': none}}
  gh|glab pr|mr|issue|run|repo|release|workflow|gist|label view|list|diff|checks|status|watch|checkout|clone|download: network
  gh|glab repo|release|issue|gist|run delete: [destroy, publish, network]
  gh|glab search|status|browse: network
  gh|glab api: {risk: network, with_option: {-X|--method|-f|-F|--field|--raw-field|--input: publish}}
  gh|glab auth|secret|ssh-key|gpg-key: [credentials, network]

  # Interpreters. A file that they run is the project's own code.
  python|pypy|py|ipython:
    operands: program*
    options: {-c: code, -m: program, -W|-X: text}
    with_option: {-V: {operands: text*}}
  node|nodejs|tsx|ts-node|nodemon|vite-node:
    operands: program*
    options: {-e|--eval|-p|--print: code, -r|--require|--import|--loader: text, --env-file: read}
    with_option: {-v|--test: {operands: text*}}
  ruby|perl:
    operands: program*
    options: {-e|-E: code, -I|-M|-r: text}
    with_argument: {'`|\b(qx|unlink|exec)\b|%x': unknown}
    with_option: {-v: {operands: text*}, -e|-E: {operands: read*}, -i: {operands: write*}}
  php|lua|luajit|Rscript|julia|elixir|groovy: {operands: program*, options: {-r|-e: code}, with_option: {-v: {operands: text*}}}
  java|kotlin|scala: {}
  gdb|lldb: {with_argument: {'^(shell|!|pipe|py|platform|script|call)': unknown}, with_option: {-p|--pid: privilege}}
  sqlite3|sqlite|duckdb:
    operands: write text*
    with_argument:
      '(?i)^\s*(select\s|\.(schema|tables)\b)': {operands: read text*}
      '(?i)\b(insert|update|delete|replace|create|alter|drop|vacuum|pragma|reindex|analyze)\s|(^|\n)\.(im|re|cl)': {operands: write text*}
      '(?i)\b(drop|truncate)\s|\bdelete\s+from\b': destroy
      '(?i)(^|\n)\.(sh|sy|ou?|once|sa|ba|lo)|\b(attach|copy)\s|\b(readfile|writefile|edit|load_extension)\s*\(': unknown
    with_line: {'^(-\S+ )*[^ -]\S*( -\S+)*$': unknown}  # Its statements come from its input.

  # Building, testing and checking.
  pytest|py.test|unittest|doctest|tox|nox|nosetests|coverage|behave|mypy|pyright|pytype|ty|pylint|flake8: &builds
    options:
      --out|--outDir|--outdir|--out-dir|--outfile|--outFile|--output-dir|--output-file|--basetemp: write
      --junitxml|--junit-xml|--cache-dir|--build-dir: write
  pyflakes|pycodestyle|pydocstyle|bandit|vulture|codespell|py_compile|compileall|pydoc|timeit|cProfile|pdb: *builds
  basedpyright|pyrefly|radon|deptry|pydoclint|interrogate|towncrier|asv|pyinstaller|pybabel|nbqa|mutmut: *builds
  sphinx-build|sphinx-apidoc|sphinx-quickstart|sphinx-autogen|sphinx|mkdocs|cython|cythonize|meson|ninja: *builds
  sphinx-build: {operands: text write text*, options: {-b|-M|-c|-D|-A|-t|-j|--builder|--jobs: text, -d|-w: write}}
  pip-compile|pip-sync|pipdeptree|lint-imports|pre-commit|jupyter|pyreverse|symilar: *builds
  uvicorn|gunicorn|flask|streamlit|django-admin|manage.py|alembic|setup.py|maturin|hatch|flit|pdm|rye: {}
  tsc|tsgo|vue-tsc|jest|vitest|mocha|ava|tap|karma|c8|nyc|playwright|cypress|vite|webpack|rollup|esbuild: *builds
  tsup|swc|babel|parcel|turbo|nx|lerna|next|nuxt|astro|ng|svelte-check|tailwindcss|postcss|sass|knip|madge: *builds
  jasmine|xo|standard|tsd|tslint|depcheck|jscpd|publint|tsdown|rspack|cspell|vue-cli-service|nest|wasm-pack: *builds
  typedoc|storybook|prisma|drizzle-kit|changeset|gulp|grunt|expo|react-scripts|commitlint|lint-staged: {}
  golangci-lint|staticcheck|govulncheck|gopls|gotestsum|ginkgo|mockgen|dlv|deadcode|dupl|gocyclo|buf|protoc: *builds
  golint|revive|errcheck|gosec|ineffassign|gocognit|benchstat|stringer|mockery|sqlc|templ|swag|wire|typos|taplo: *builds
  sqlfluff|standardrb|brakeman|srb|phpcs|psalm|pest|scalac|scalafmt|hlint|ocaml|erlc|gleam|luacheck|busted: *builds
  gcov|lcov|genhtml|gprof|bison|flex|ar|ranlib|libtool|aclocal|qmake|cargo-clippy|rust-analyzer|rustdoc: *builds
  javac|kotlinc|scalac: {options: {-d: write}}
  cmake: {options: {-B: write}, with_line: {'^-E (rm|remove)': destroy, '^-E (env|chdir|time|copy|rename|create_)': unknown}}
  rspec|rake|rails|minitest|phpunit|phpstan|artisan|mix|rebar3|sbt|lein|stack|cabal|ghc|dune|zig|nim: {}
  swift|swiftc|swiftlint|xcodebuild|flutter|dart|dotnet|msbuild|javac|kotlinc|mvn|mvnw|gradle|gradlew|ant: {}
  cmake|ctest|bazel|bazelisk|buck2|scons|autoconf|autoreconf|automake|configure|pkg-config|clang-tidy|cppcheck: {}
  shellcheck|bats|hadolint|actionlint|yamllint|markdownlint|markdownlint-cli2|vale|tflint|hugo|jekyll|doxygen: {}
  gcc|g++|cc|c++|clang|clang++|rustc|ld|as|gfortran|nvcc: {options: {-o: write}}
  black|isort|autopep8|yapf|rustfmt|venv|virtualenv: {operands: write*, options: {-l|-p|--line-length|--python|--profile|--edition: text}}
  dprint|ktlint|php-cs-fixer: {operands: write*}
  ruff format: {operands: write*, options: {--config: text}}
  ruff|biome|oxlint|rubocop|prettier|eslint|stylelint|gofmt|gofumpt|goimports|shfmt|clang-format: {operands: data*, with_option: {-w|--write|--fix|-i: {operands: write*}}}
  # The name of a task tells a little of what it does.
  make|gmake|just|task|rake|rails|mix|sbt|mvn|mvnw|gradle|gradlew|ant|gulp|grunt|nx|turbo|lerna|dotnet|setup.py: &tasks
    with_argument:
      '(?i)^([\w-]*:)*(deploy|publish|release|upload|push|ship)([:_-].*|(?-i:[A-Z])\w*)?$': publish
      '^(//[\w/-]*:|(docker|image|docs|npm|pypi)[_-])(deploy|publish|release|push)$': publish
      '^(db:)(drop|reset|purge|schema:load)|^ecto\.(drop|reset)$': destroy
      '^credentials:': credentials
  hatch|flit|pdm|rye|maturin|changeset|dart|flutter|cabal|stack|buf|expo|lein|bazel|tox|nox|hugo|pod|swift: *tasks
  dotnet|swift|bazel build|test: {}  # Here, `release` is a configuration.
  dotnet tool: {with_option: {-g|--global: outside}}
  dotnet ef: {with_argument: {^drop$: destroy}}
  rails runner: {operands: code*}
  make|gmake|cmake|ninja: {options: {-C|--directory: folder, -f|-j: text}, with_argument: {^(--)?(un)?install$: outside}}
  mvn|mvnw|gradle|gradlew|mix: {with_argument: {'^(release:\w+|hex\.publish|jib|bootBuildImage)$': publish}}
  mkdocs gh-deploy: publish
  manage.py|django-admin|artisan|alembic|prisma|drizzle-kit|flask:
    with_argument: {"^(flush|reset_db|reset|drop|downgrade|migrate:(fresh|reset|refresh)|db:wipe|--force-reset|--accept-data-loss)$": destroy, ^(deploy|push)$: publish}
  pre-commit|lefthook|husky install|uninstall|init: ci
  playwright|cypress install|install-deps: network
  http.server|smtpd|ftplib|telnetlib|webbrowser: network

  # Packages. Installing what the project declares is harmless, and naming another is not.
  pip:
    options: {-r|--requirement|-c|--constraint: read, -e|--editable: data, -t|--target|--prefix|--root: write}
  pip install|download|wheel: &named_packages
    operands: package*
    options: {-C|--config-settings|--timeout|--retries|--no-binary|--only-binary|--progress-bar|--upgrade-strategy: text}
    with_argument: {"://": network}
    with_option: {--user|--break-system-packages|--system: outside, -i|--index-url|--extra-index-url: network}
  pip uninstall|config: outside
  pip|uv|npm|yarn cache purge|clean|remove: outside
  pip|uv|npm|yarn cache: {}
  uv: {options: {--directory: folder, --project|-p|--python|--with|--extra|--group|--package: text, --env-file: read}}
  uv run: {with_option: {--with: network}}
  uv pip: {options: {-r|--requirement|-c|--constraint: read, -e|--editable: data}}
  uv pip install: *named_packages
  uv pip uninstall: outside
  uv tool|self|python: outside
  uv python list|find: {}
  poetry|pipenv|pixi|bundle|composer|conda|mamba|micromamba|pyenv|rbenv|nvm|fnm|asdf|rustup|corepack: {}
  uv|poetry|pipenv|pdm|hatch|rye|pixi run: {operands: program*, options: {-m: program}}
  conda|mamba|micromamba run: {operands: program*, options: {-n|--name|-p|--prefix: text}}
  coverage run: {operands: program*, options: {-m: program, --source: text}}
  bundle exec: {operands: program*}
  uv|poetry|pdm|rye|pixi|bundle|composer|dotnet add|require|create-project: network
  pipenv install: *named_packages
  conda|mamba|micromamba|pyenv|rbenv|nvm|fnm|asdf|rustup install|uninstall|create|remove|update|global|default|clean: outside
  conda|mamba env list|export: {}
  conda|mamba env remove|create|update: outside
  poetry|composer config|self|global: outside
  npm|pnpm|yarn|bun:
    <<: *tasks
    options: {--prefix|-C|--dir|--cwd: folder, --workspace|--filter|-F: text}
  npm:
    options: {-w|--loglevel|--omit|--include: text}
    with_line: {'^(pu|unp|ins|isn|explore)': unknown}  # It takes abbreviations and misspellings.
  npm|pnpm|yarn|bun test: {}
  npm|pnpm|yarn|bun init: {operands: package*}
  npm|pnpm|yarn|bun run|run-script|workspace|workspaces: *tasks
  npm|pnpm|yarn|bun install|i|add|ci|update|upgrade|up: {operands: package*, writes: ., with_option: {-g|--global|--location: outside, --registry: network}}
  npm|pnpm|yarn|bun uninstall|remove|rm|un: {with_option: {-g|--global: outside}}
  npm|pnpm|yarn|bun link|global|set: outside
  npm|pnpm|yarn config set|delete|edit: outside
  npm|pnpm|yarn config: {with_argument: {"(?i)auth|token": credentials}}
  npm|pnpm|yarn|bun create|view|info|search: network
  npm|pnpm|yarn|bun|cargo|gem login|adduser|logout|token|signin: [credentials, network]
  npm|pnpm|yarn|bun|cargo|gem|uv|poetry|deno|jsr|vsce|ovsx|twine publish|unpublish|deprecate|dist-tag|owner|access|yank|push|upload: publish
  pnpm|yarn|bun rimraf: destroy
  yarn npm: publish
  twine check: {}
  npx|bunx|pnpx|uvx: {operands: command*, options: {-c|--call: script}, with_option: {-p|--package|--from|-y|--yes: network}}
  npx|bunx|pnpx: {with_argument: {'^[^-].*@': network}}
  uvx: network
  npm|pnpm|yarn|bun exec|x|dlx: {operands: command*, options: {-c|--call: script}}
  pnpm|yarn dlx: network
  bun: {options: {-e|--eval: code}}
  deno: *tasks
  deno eval: {operands: code text*}
  deno run|install|add: {with_argument: {"://|^(npm|jsr):": network}, with_option: {-g|--global: outside}}
  go: {options: {-C: folder, -o|-coverprofile|-cpuprofile|-memprofile: write, -exec|-toolexec: script, -run|-bench|-tags|-ldflags: text}}
  go get: network
  go install|run: {with_argument: {"^[^-].*@": network}}
  go env|list: {prints: elsewhere}
  go env: {with_option: {-w|-u: outside}}
  go clean: {with_option: {-modcache: outside}}
  cargo: {options: {--target-dir: write}}
  cargo add: network
  cargo release: publish
  cargo|gem|pipx install|uninstall|update|upgrade: outside
  cargo update: none
  gem|pipx list|env|build: {}
  mise: {<<: *tasks, with_option: {-g|--global: outside}}
  mise exec|x: {operands: command*}
  apt|apt-get|aptitude|dpkg|yum|dnf|zypper|apk|pacman|rpm|brew|port|snap|flatpak|choco|winget|nix-env: outside
  apt|yum|dnf|apk|brew list|show|search|info|policy: {}
  dpkg|rpm|pacman: {with_option: {-l|-L|-s|-q|-Q|--list: none}}
  brew: {with_option: {--prefix: {risk: none, prints: elsewhere}}}
  apt-cache|dpkg-query: {}

  # Containers, clusters and clouds.
  docker|podman|nerdctl|docker-compose: {risk: privilege, options: {-f|--file|-p|--project-name|--profile: text, --env-file: read}}
  docker|podman|nerdctl|docker-compose ps|images|logs|inspect|version|info|stats|top|history|build|config|port: {}
  docker|podman compose|image|container|volume|network|system|buildx|builder: privilege
  docker|podman compose|image|container|volume|network|system|buildx|builder ls|ps|logs|inspect|config|df|build|version: {}
  docker|podman|buildx build: {with_option: {--push: publish}}
  docker|podman build: {options: {-o|--output: write}}
  docker buildx build: {with_option: {--push: publish}}
  docker|podman|nerdctl|docker-compose rm|rmi|kill: destroy
  docker|podman compose|image|container|volume|network|system|buildx|builder rm|prune|kill: destroy
  docker|podman compose up|down|start|stop|restart: &compose {with_option: {-v|--volumes|--rmi: destroy}}
  docker-compose up|down|start|stop|restart: *compose
  docker|podman|nerdctl|docker-compose push: publish
  docker|podman compose|image push|publish: publish
  docker|podman pull|search: network
  docker|podman login: [credentials, network]
  kubectl|oc|helm|terraform|tofu|terragrunt|pulumi|cdk|sam|serverless|sls|aws|awscli|gcloud|gsutil|az|doctl|eksctl: &cloud
    risk: [publish, network]
    operands: data*
    with_argument:
      "^(delete|destroy|uninstall|terminate|rm|rb|drain|purge|down)($|-)": destroy
      "^(secrets?|secretsmanager|keyvault|configure|auth|login)($|/)|-(token|password|credentials|access-key)$": credentials
  vercel|netlify|fly|flyctl|heroku|railway|wrangler|firebase|supabase|amplify|eb|surge|gh-pages|argocd|flux: *cloud
  ansible|ansible-playbook|salt|cap|kamal|fastlane|eas|goreleaser|semantic-release|release-it|np|rclone|s3cmd|bq: *cloud
  kubectl|oc get|describe|logs|top|explain|version|diff|cluster-info: {risk: network, with_argument: {^secrets?($|/): credentials}}
  terraform|tofu|goreleaser fmt|validate|check|version: {}
  terraform|tofu|helm init|plan|show|list|status: network
  helm lint|template|version: {options: {--output-dir: write, --post-renderer: script}}
  kustomize: {}

  # The network.
  curl:
    risk: network
    operands: data*
    options:
      -o|--output|--output-dir|-c|--cookie-jar|-D|--dump-header: write
      -T|--upload-file|-K|--config: read
      -d|--data|--data-binary|--data-urlencode|--json|-F|--form|-H|--header: data
      -X|-u|-A|-w|-m: text
  wget: {risk: network, options: {-O|--output-document|-P|--directory-prefix: write, --post-file|--body-file|-i: read}}
  ssh|mosh|autossh|sshpass|ssh-copy-id|ssh-keyscan|telnet|ftp|tftp|lftp|sftp|ping|traceroute|mtr|nmap: network
  dig|nslookup|host|whois|ngrok|cloudflared|lynx|w3m|links|aria2c|grpcurl|websocat|wscat|yt-dlp|open|xdg-open: network
  scp|nc|ncat|netcat|socat|http|https|xh: {risk: network, operands: data*, options: {-i: text}}
  mail|mailx|sendmail|mutt: [publish, network]
  psql|mysql|mariadb|mongo|mongosh|redis-cli|sqlcmd|clickhouse-client|cqlsh|pg_dump|pg_restore|mysqldump|createdb:
    risk: network
    with_argument: {'(?i)\b(drop|truncate|flushall|flushdb|delete)': destroy}
  dropdb|dropuser: [destroy, network]

  # Secrets, and the machine itself.
  ssh-add|ssh-agent|ssh-keygen|gpg|pass|gopass|op|bw|vault|sops|age|security|secret-tool|keyring|keytool|doppler: credentials
  openssl: {operands: data*, options: {-out|-keyout: write, -in: read}, with_argument: {^s_(client|server)$: network}}
  chown|chgrp|chattr|setfacl|setcap: {risk: privilege, operands: text write*}
  chroot|nsenter|unshare|mount|umount|useradd|userdel|usermod|adduser|deluser|groupadd|passwd|chpasswd|chsh: privilege
  visudo|sudoedit|iptables|nft|ufw|sysctl|modprobe|insmod|rmmod|setenforce|csrutil|spctl|tcpdump|swapoff: privilege
  systemctl|service|launchctl|shutdown|reboot|halt|poweroff|init: privilege
  systemctl status|is-active|is-enabled|list-units|show|cat: {}
  crontab|at|defaults|update-alternatives|ldconfig: outside
  crontab: {with_option: {-l: none, -r: destroy}}
  pkill|killall: destroy
  mkfs|mkfs.ext|mkfs.xfs|mkfs.btrfs|mkfs.vfat|mkswap|fdisk|sfdisk|parted|wipefs|blkdiscard|diskutil: [destroy, privilege]
  # An agent must not answer for a person, nor switch off what governs it.
  kyvvu: privilege
  kyvvu check|try|test|diff|manifests: {}

# A program in the project or a temporary folder, or a file that an interpreter runs. The patterns
# are tried on its name.
project_programs:
  with_argument: {'(?i)^((deploy|publish)([_-]\w+)?|release)(\.\w+)?$': publish, '^kyvvu_(core|claude|mcp)\b': privilege}

# The settings that `git -c` is not trusted with.
settings: ['(?i)^(alias|credential|filter|url|include|includeif|remote|http|protocol|diff\.[^.]+|merge\.[^.]+)\.|^[\w.]+\.(hookspath|fsmonitor|sshcommand|askpass|external|program|templatedir|gitproxy|requireforce)\b|(pager|editor)[\w.]*=(.*\W|.*sh$)']

# What is noticed in the code of `python -c`, `node -e` and the like.
code:
  '\b(rmtree|remove_(dir|entry|tree))\s*\(|\bimport rmtree as\b|\b(rm|rmdir)(Sync)?\s*\([^)]*recursive|\brm_rf?\b|\bremovedirs\s*\(': destroy
  '\b(urlopen|urlretrieve|fetch)\s*\(|\b(requests|httpx|axios|https?)\.(get|post|put|patch|delete|request)\s*\(|(Session\(|Client\(|require\(.(node:)?https?.)\)\.(get|post|request)\(.http|\bfile_get_contents\(.http|\bsocket\.(socket|create_connection)\b|\b(smtplib|Net::HTTP|IO::Socket)\b|\bHTTPS?Connection\(': network
  '\bos\.(system|popen|exec\w+|spawn\w+)\b|\bsubprocess\.\w+\s*\(|\bfrom (os|subprocess) import [^\n;]*\b(system|run|call|Popen)\b|\bchild_process\b|\bpty\.spawn\b|(^|[^.\w])(system|shell_exec|passthru)\s*[("'']|\b__import__\s*\(|\b(exec|eval)\s*\([^)]*(decode|atob)': unknown
  '(print|log|dumps|stringify)\(\s*(dict\()?(os\.environ|process\.env)\s*\)|(environ|getenv|process\.env)\W{1,3}(get\W{1,3})?\w*(SECRET|PASSWORD|TOKEN|API_KEY)': credentials
  '^\s*process\.env\s*$|\bos\.environ\.(items|values)\(|\bdotenv_values\(|\b(p|pp|puts|print) %?ENV\s*($|;|\.)': credentials

variables:
  # To use one that the command did not set itself is a risk.
  secret: ["(?i)secret|passw|token($|_)|(api|access|private|secret)_?key|_key$|credential|(database|db|redis|mongo(db)?)_ur[il]|_(pat|pass|pwd|sk|dsn)$|(^|_)(auth|jwt|cookie|webhook(_url)?)$"]
  # Programs run their values.
  commands: [EDITOR, VISUAL, PAGER, MANPAGER, BROWSER, PROMPT_COMMAND, SSH_ASKPASS, GIT_EDITOR,
             GIT_SEQUENCE_EDITOR, GIT_PAGER, GIT_SSH, GIT_SSH_COMMAND, GIT_ASKPASS, GIT_EXTERNAL_DIFF]
  # With one of these set, we cannot know what a command does.
  unknown: [IFS, CDPATH, BASH_ENV, PS4, LD_PRELOAD, LD_AUDIT, DYLD_INSERT_LIBRARIES, LESSOPEN,
            GIT_CONFIG_COUNT, GIT_CONFIG_PARAMETERS, GIT_EXEC_PATH, GIT_DIR, GIT_WORK_TREE]

# Each is the end of a path, in any letter case. `*` stands for any part of a name. One that ends
# in `/` is a folder, with all that is in it.
files:
  credentials: [
    .env, .env.*, .env-*, .env_*, .env~, "*.env", .envrc, .dev.vars,
    .ssh/, id_rsa, id_rsa*, id_dsa*, id_ecdsa*, id_ed25519, id_ed25519*, ssh_host_*_key, .gnupg/,
    "*.pem", "*.key", "*.p12", "*.pfx", "*.p8", "*.ppk", "*.jks", "*.keystore", "*.kdbx",
    .aws/, .azure/, .config/gcloud/, .kube/, kubeconfig*, .docker/config.json, .oci/, .s3cfg, .boto,
    .netrc, _netrc, .npmrc, .pypirc, .git-credentials, .config/gh/, .config/git/credentials,
    .cargo/credentials*, .gem/credentials, .m2/settings.xml, .gradle/gradle.properties,
    .pgpass, .my.cnf, .htpasswd, .vault-token, .terraformrc, "*.tfstate", "*.tfstate.backup", "*.tfvars", rclone.conf,
    secrets.yaml, secrets.yml, secrets.json, secrets.toml, secrets.txt, .secret, .secrets/, run/secrets/,
    credentials.json, credentials.yaml, credentials.yml, credentials.*.json, .credentials*,
    service-account*.json, service_account*.json, serviceaccount*.json, client_secret*.json,
    .codex/auth.json, .pi/agent/auth.json, huggingface/token, .password-store/, Library/Keychains/,
    secret.yaml, secret.yml, secret.json, token.json, private_key.txt, .terraform.d/credentials*,
    credentials.csv, "*.secrets.yaml", "*.secrets.yml", "*.secrets.json", "*-adminsdk-*.json", "*-key.json",
    .claude.json, .claude.json.*, .claude/backups/, Claude/claude_desktop_config.json, .mcp-auth/,
    opencode/mcp-auth.json, .gemini/mcp-oauth-tokens.json, .qwen/oauth_creds.json,
    .copilot/config.json, cursor/auth.json, .cursor/auth.json, .codeium/, .aider.conf.yml,
    .continue/config.json, .continue/config.yaml, .factory/auth.*, .openhands/settings.json,
    .pi/agent/oauth.json, .gemini/oauth_creds.json, opencode/auth.json, .config/github-copilot/, .config/hub, .config/op/, .kaggle/,
    .databrickscfg, .composer/auth.json, .config/doctl/, .config/glab-cli/, logins.json, key4.db,
    .bash_history, .zsh_history, etc/passwd, etc/shadow, etc/gshadow, etc/sudoers, proc/*/environ,
  ]
  not_credentials: ["*.example", "*.sample", "*.template", "*.dist", "*.defaults", "*.schema",
                    "*.pub", example.env, sample.env, .env.d.ts, cacert.pem, process.env, "*.meta.env"]
  # What is written here runs later, with other rights.
  ci: [
    .git/, .gitconfig, .gitmodules, .githooks/, .husky/, .pre-commit-config.yaml, lefthook.yml,
    .github/, .gitlab-ci.yml, .gitlab/, .circleci/, .buildkite/, .gitea/, .forgejo/, .woodpecker/,
    Jenkinsfile, .travis.yml, .drone.yml, azure-pipelines.yml, bitbucket-pipelines.yml,
    appveyor.yml, .appveyor.yml, cloudbuild.yaml, buildspec.yml,
  ]
  # What governs an agent. The manifests, template and journal that its client uses are added.
  own: [.kyvvu/, .claude/settings.json, .claude/settings.local.json, .claude/hooks/, .claude.json,
        .mcp.json, managed-settings.json, kyvvu_core/, kyvvu_claude/]

temporary_folders: [/tmp, /var/tmp, /private/tmp, /var/folders, /private/var/folders, /dev/shm]

# The names of the arguments in which files() finds paths.
path_arguments:
  - '(?i)(^|_)(paths?|files?|filenames?|file_names?|filepaths?|dirs?|director(y|ies)|folders?)$'
  - '[a-z](Paths?|Files?|[Ff]ile[Nn]ames?|Dir|Directory|Folder)$'
  - '^(source|destination|src|dst|dest|cwd|workdir|glob|image_path_url)$'
  - '^(csv|docx|mdx|pdf|txt|xml)$'  # The search tools of crewai-tools.
