//! An error on the wire.

use crate::wire::{self, Abort, Payload};
use crate::{Error, PeerName};

/// With its head, it fits the smallest payload.
const MAX_CAUSE_BYTES: usize = 992;

pub(in crate::endpoint) fn write(error: &Error) -> Payload {
    let (cause, culprit, text) = match error {
        // Every rank has a server of its own.
        Error::PeerLost { peer: PeerName::OffloadServer, .. } => {
            (Abort::ABANDONED, None, error.to_string())
        }
        Error::PeerLost { peer, cause } => (Abort::PEER_LOST, Some(*peer), cause.clone()),
        Error::Abandoned { peer, cause } => (Abort::ABANDONED, Some(*peer), cause.clone()),
        Error::Mismatch(calls) => (Abort::MISMATCH, None, calls.clone()),
        other => (Abort::ABANDONED, None, other.to_string()),
    };
    let rank = if let Some(PeerName::Rank(rank)) = culprit { rank as u64 } else { u64::MAX };
    wire::join(&Abort { cause, rank }, cut(&text, MAX_CAUSE_BYTES).as_bytes())
}

pub(in crate::endpoint) fn read(sender: PeerName, payload: &[u8]) -> Option<Error> {
    let (Abort { cause: code, rank }, bytes) = wire::split(payload)?;
    let peer = if rank == u64::MAX { sender } else { PeerName::Rank(rank as usize) };
    let cause = (bytes.len() <= MAX_CAUSE_BYTES).then(|| text(bytes))?;
    Some(match code {
        Abort::PEER_LOST => Error::PeerLost { peer, cause },
        Abort::MISMATCH => Error::Mismatch(cause),
        _ => Error::Abandoned { peer, cause },
    })
}

impl Error {
    /// For a layer above that reports errors itself. It is at most [`Self::MAX_BYTES`] long.
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Vec<u8> {
        write(self).to_vec()
    }

    /// The reverse. An error that names no rank is put down to its `sender`.
    #[doc(hidden)]
    pub fn from_bytes(sender: PeerName, bytes: &[u8]) -> Option<Self> {
        read(sender, bytes)
    }

    #[doc(hidden)]
    pub const MAX_BYTES: usize = size_of::<Abort>() + MAX_CAUSE_BYTES;
}

pub(super) fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// A peer's words, fit for one line of a terminal.
pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, " ")
}
