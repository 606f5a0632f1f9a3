use std::fmt::Display;

use weftlink_transport::settings::SettingError;

use crate::secret::MIN_SECRET_CHARACTERS;

/// Why a job could not start.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A start-up variable is malformed or out of range.
    #[error(transparent)]
    Setting(#[from] SettingError),

    /// Some of the start-up variables are set, but not all.
    #[error(
        "{} must be set too; start the program with `weftlink run`, or give every rank \
         WEFTLINK_RANK, WEFTLINK_SIZE, WEFTLINK_ROOT and WEFTLINK_SECRET",
        missing.join(" and ")
    )]
    Incomplete {
        /// The variables that are not set.
        missing: Vec<&'static str>,
    },

    /// The secret is short enough to guess.
    #[error(
        "WEFTLINK_SECRET must have {MIN_SECRET_CHARACTERS} characters or more; \
         `openssl rand -hex 32` makes a good one"
    )]
    ShortSecret,

    /// The system refused something that start-up needs.
    #[error(transparent)]
    System(#[from] weftlink_transport::Error),
}

impl Error {
    pub(crate) fn system(action: impl Display, cause: impl Into<std::io::Error>) -> Self {
        weftlink_transport::Error::system(action, cause).into()
    }
}
