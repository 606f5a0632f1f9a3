//! The last step of a connection, at either end.

use std::time::{Duration, Instant};

use super::exchange::Line;
use crate::{Connection, Error, Result, SharedEndpoint};

/// A connection whose ends know each other, and wait for a link.
pub(super) struct Linking {
    pub(super) line: Line,
    pub(super) connection: Connection,
    pub(super) since: Instant,
}

impl Linking {
    pub(super) fn is_done(&mut self, endpoint: &SharedEndpoint, timeout: Duration) -> Result<bool> {
        let other_end = self.line.other_end;
        let is_told = self.line.flush().map_err(|cause| Error::no_connection(other_end, cause))?;
        let is_linked = endpoint.with(|endpoint| {
            endpoint.catch_up();
            endpoint.is_linked(self.connection)
        });
        if is_linked.map_err(|cause| Error::no_connection(other_end, cause))? && is_told {
            return Ok(true);
        }
        if self.since.elapsed() > timeout {
            let waiting_for = format!("a link to the endpoint at {}", other_end.ip());
            return Err(Error::Timeout { after: timeout, waiting_for, absent: [].into() });
        }
        Ok(false)
    }

    pub(super) fn abandon(&self, endpoint: &SharedEndpoint) {
        endpoint.with(|endpoint| endpoint.hang_up(self.connection));
    }
}
