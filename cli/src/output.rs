//! Printing that does not panic when nobody reads, as `println!` does.

use std::fmt::Display;
use std::io::{self, Write};

use crate::error::{Error, Result};

/// Prints a line on stderr, in one write, so that ranks' output cannot split it.
pub(crate) fn report(message: impl Display) {
    let _ = io::stderr().write_all(format!("weftlink: {message}\n").as_bytes());
}

/// Standard output, which of a job's ranks only rank 0 writes. A failure waits for
/// [`finish`](Self::finish), so that rank 0 stays in step with the others.
pub(crate) struct Output {
    is_silent: bool,
    failure: Option<io::Error>,
}

impl Output {
    pub(crate) fn of_rank(rank: usize) -> Self {
        Self { is_silent: rank != 0, failure: None }
    }

    pub(crate) fn line(&mut self, text: impl Display) {
        if !self.is_silent && self.failure.is_none() {
            self.failure = io::stdout().write_all(format!("{text}\n").as_bytes()).err();
        }
    }

    pub(crate) fn json(&mut self, document: &impl serde::Serialize) {
        let text = serde_json::to_string_pretty(document);
        self.line(text.expect("it has only numbers, strings and lists"));
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.failure.is_some()
    }

    /// A reader that has seen enough, such as `head`, is no error.
    pub(crate) fn finish(self) -> Result<()> {
        let failure = self.failure.filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe);
        failure.map_or(Ok(()), |cause| Err(Error::Output(cause)))
    }
}

/// Such as "1 rank" or "2 ranks".
pub(crate) fn count_of(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
