//! What a program carries from rank 0 to the others, to start a job by its own means.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// What the ranks of one job need to meet: where rank 0 listens, and a random key. It comes from
/// [`Builder::make_id`](crate::Builder::make_id).
///
/// Whoever has it can join that job, so pass it as you would a password. As text it is hexadecimal.
#[derive(Clone, PartialEq, Eq)]
pub struct JobId(pub(crate) weftlink_bootstrap::JobId);

impl JobId {
    /// Its length as bytes.
    pub const BYTES: usize = weftlink_bootstrap::JobId::BYTES;

    /// Its bytes, which any host can read.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0.to_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    ///
    /// # Errors
    /// [`Error::Argument`] if the bytes are something else, or have another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(weftlink_bootstrap::JobId::from_bytes(bytes)?))
    }
}

impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(text.parse()?))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Leaves the key out.
impl fmt::Debug for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
