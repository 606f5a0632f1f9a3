//! What a command printed by the time it ended.

use std::process::Command;

#[derive(Debug)]
pub(crate) struct Printed {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Printed {
    pub(crate) fn by(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

/// The stdout of a command that must succeed, and print nothing else.
#[track_caller]
pub(crate) fn succeeds(command: &mut Command) -> String {
    let printed = Printed::by(command);
    assert!(printed.code == Some(0) && printed.stderr.is_empty(), "{command:?}: {printed:#?}");
    printed.stdout
}

/// Runs a command that must exit with `code`, and have `words` on stderr once.
#[track_caller]
pub(crate) fn fails(command: &mut Command, code: i32, words: &str) -> Printed {
    let printed = Printed::by(command);
    let is_as_expected = printed.code == Some(code) && printed.stderr.matches(words).count() == 1;
    assert!(is_as_expected, "{command:?} should give {code} and {words:?}: {printed:#?}");
    printed
}
