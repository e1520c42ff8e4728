use std::time::Duration;

use super::{error::Error, *};

const STABLE: Gate = Gate::stable("Topology", "");
const ALPHA: Gate = Gate::alpha("Shiny", "");

#[derive(Debug, PartialEq)]
struct Options {
    level: i32,
    timeout: Duration,
    elect: bool,
    gates: [bool; 2],
}

const DEFAULTS: Options = Options { level: 0, timeout: Duration::from_secs(10), elect: false, gates: [true, false] };

fn try_line(stray_word: StrayWord, line: &str) -> Result<Parsed<Options>, Error> {
    parse("Does things.\n\nUsage: sidecar [flags]\n", stray_word, line.split_whitespace(), |flags| {
        flags.group("Main");
        let gates = Gates::read(flags, &[STABLE, ALPHA]);
        flags.without_effect("pprof", false, "this is not Go");
        Options {
            level: flags.get("v", 0, "Verbosity."),
            timeout: flags.get("timeout", DEFAULTS.timeout, "Deadline."),
            elect: flags.get("leader-election", false, "Elect."),
            gates: [STABLE, ALPHA].map(|gate| gates.is_on(gate)),
        }
    })
}

fn run(stray_word: StrayWord, line: &str) -> (Options, Vec<String>) {
    match try_line(stray_word, line) {
        Ok(Parsed::Run { options, warnings, .. }) => (options, warnings),
        _ => panic!("{line} was not accepted"),
    }
}

#[test]
fn every_spelling_means_the_same() {
    for line in ["-v=5", "-v 5", "--v=5", "--v 5", "-v5", "-v=1 -v=5"] {
        assert_eq!(run(StrayWord::EndsFlags, line), (Options { level: 5, ..DEFAULTS }, vec![]), "{line}");
    }
}

#[test]
fn a_value_may_start_with_a_dash_and_the_last_occurrence_wins() {
    let (options, _) = run(StrayWord::EndsFlags, "--v -1 --leader-election -timeout 1m --leader-election=false");
    assert_eq!(options, Options { level: -1, timeout: Duration::from_mins(1), ..DEFAULTS });
}

#[test]
fn a_stray_word_is_read_as_upstream_reads_it_and_explained() {
    let line = "--leader-election false --v=3";
    let (options, warnings) = run(StrayWord::EndsFlags, line);
    assert_eq!(options, Options { elect: true, ..DEFAULTS });
    assert!(warnings[0].contains("read as true") && warnings[0].ends_with("ignored too: --v=3"), "{warnings:?}");

    let (options, warnings) = run(StrayWord::IsSkipped, line);
    assert_eq!((options, warnings.len()), (Options { elect: true, level: 3, ..DEFAULTS }, 1));

    let (options, warnings) = run(StrayWord::IsSkipped, "-- --v=3");
    assert_eq!((options, warnings.len()), (DEFAULTS, 1));
}

#[test]
fn gates_merge_and_all_alpha_yields_to_a_named_gate() {
    let gates = |line| run(StrayWord::EndsFlags, line).0.gates;
    assert_eq!(gates("--feature-gates=Topology=false, --feature-gates=Shiny=1"), [false, true]);
    assert_eq!(gates("--feature-gates=AllAlpha=true,AllBeta=false"), [true, true]);
    assert_eq!(gates("--feature-gates=Shiny=false,AllAlpha=true"), [true, false]);
}

#[test]
fn what_has_no_effect_is_accepted_with_one_warning() {
    for line in ["--feature-gates=HonorPVReclaimPolicy=true", "--feature-gates=WatchList=true", "--pprof --pprof"] {
        let (options, warnings) = run(StrayWord::EndsFlags, line);
        assert_eq!((options, warnings.len()), (DEFAULTS, 1), "{line}");
    }
}

#[test]
fn errors_name_the_cause() {
    for (line, expected) in [
        ("--leader_election", "unknown flag --leader_election; did you mean --leader-election?"),
        ("--zzz", "unknown flag --zzz"),
        ("--timeout", "flag --timeout needs a value"),
        ("--timeout=5", r#"invalid value "5" for --timeout: expected a duration such as 500ms, 90s or 1h30m"#),
        ("--leader-election=yes", r#"invalid value "yes" for --leader-election: expected true or false"#),
        ("---v", r#""---v" is not a well-formed flag"#),
        ("--feature-gates=Shiny", r#"invalid value "Shiny" for --feature-gates: Shiny lacks =true or =false"#),
        (
            "--feature-gates=topolgy=true",
            r#"invalid value "topolgy" for --feature-gates: unknown feature gate; did you mean Topology?"#,
        ),
    ] {
        assert_eq!(try_line(StrayWord::EndsFlags, line).err().map(|error| error.to_string()).unwrap(), expected);
    }
}

#[test]
fn help_lists_flags_with_defaults() {
    let Ok(Parsed::Help(text)) = try_line(StrayWord::EndsFlags, "-h") else { panic!("no help") };
    assert!(text.contains("Main:\n") && text.contains("--timeout duration (default 10s)\n      Deadline."), "{text}");
}
