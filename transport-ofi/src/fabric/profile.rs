//! A provider's limits, and what has to be known about it that `fi_info` does not say.

use weftlink_transport::{Access, CostLine};

use super::offer::Offer;
use super::sys;

/// Providers that have to be treated alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    /// `shm`
    SharedMemory,
    /// `tcp` and `net`, alone or under `ofi_rxm`
    Tcp,
    /// `sockets` and `udp`, which are meant for testing
    Reference,
    /// Any other
    Hardware,
}

impl Family {
    pub(super) fn of(offer: &Offer) -> Self {
        match offer.provider().split(';').next() {
            Some("shm" | "sm2") => Self::SharedMemory,
            Some("tcp" | "net") => Self::Tcp,
            Some("sockets" | "udp") => Self::Reference,
            _ => Self::Hardware,
        }
    }

    pub(super) fn is_last_resort(self) -> bool {
        matches!(self, Self::SharedMemory | Self::Reference)
    }
}

/// When it is known that a message will arrive with no further call on its sender.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Departure {
    /// When `fi_inject` returns, for it has then been copied into the peer's queue.
    OnInject,
    /// At its completion, if the socket had room, and otherwise when the peer acknowledges it:
    /// the provider completes a small send that it has only staged. `FI_TRANSMIT_COMPLETE` would
    /// make every send wait for the peer's poll, and `ofi_rxm` ignores it on a single send.
    ThroughSocket,
    /// At its `FI_TRANSMIT_COMPLETE` completion.
    OnCompletion,
}

pub(crate) struct Profile {
    /// Two endpoints can talk only if this is the same.
    pub(crate) dialect: String,
    pub(crate) departure: Departure,
    pub(crate) is_host_only: bool,
    pub(crate) poll_enters_kernel: bool,
    pub(crate) cost: CostLine,
    pub(crate) max_frame: usize,
    pub(crate) max_inject: usize,
    pub(crate) max_transfer: usize,
    pub(crate) one_sided: Access,
    /// Whether a read or write may never complete once its peer has gone. Such a provider is not
    /// given a user's buffer.
    pub(crate) loses_transfers: bool,
    pub(crate) needs_local_region: bool,
    /// Whether remote completion data has room for both a link and a value.
    pub(crate) has_wide_notifications: bool,
}

impl Profile {
    pub(super) fn of(offer: &Offer) -> Self {
        let (family, endpoint) = (Family::of(offer), offer.endpoint());
        let max_inject = offer.transmit().inject_size;
        let line = |fixed_ns, bytes_per_ns| CostLine { fixed_ns, bytes_per_ns };
        let (departure, max_frame, cost) = match family {
            // Larger sends complete in order across all peers, so one dead peer would stop all.
            Family::SharedMemory => (Departure::OnInject, max_inject, line(700.0, 4.0)),
            Family::Tcp => (Departure::ThroughSocket, (64 << 10) + 64, line(7_300.0, 3.0)),
            Family::Reference => (Departure::OnCompletion, (64 << 10) + 64, line(20_000.0, 1.0)),
            // The cost is nominal: it ranks the fabric behind verbs and ahead of TCP. Frames are
            // small because their buffers count against `ulimit -l`.
            Family::Hardware => (Departure::OnCompletion, 16 << 10, line(3_000.0, 10.0)),
        };
        let max_frame = max_frame.min(endpoint.max_msg_size);

        let is_host_only = family == Family::SharedMemory;
        // Only the layout of shared memory changes with the release.
        let release = if is_host_only { offer.library.version() } else { String::new() };
        let (provider, version) = (offer.provider(), endpoint.protocol_version);
        // `tcp` says nothing of a read whose request it could not send, and the layers that make
        // other providers reliable may wait for a closed target for ever. So may EFA.
        let loses_transfers = family == Family::Tcp || provider.contains(';') || provider == "efa";
        Self {
            dialect: format!("{provider}{release} v{version}/{max_frame}"),
            departure,
            is_host_only,
            poll_enters_kernel: matches!(family, Family::Tcp | Family::Reference),
            cost,
            max_frame,
            max_inject,
            max_transfer: if loses_transfers { max_frame } else { endpoint.max_msg_size },
            loses_transfers,
            one_sided: one_sided(offer, family),
            needs_local_region: offer.needs(sys::FI_MR_LOCAL) && !loses_transfers,
            // `ofi_rxm` crashes if a connection ends in the midst of a write with such data.
            has_wide_notifications: offer.domain().cq_data_size >= size_of::<u64>()
                && !provider.ends_with("ofi_rxm"),
        }
    }
}

fn one_sided(offer: &Offer, family: Family) -> Access {
    let (provider, has) = (offer.provider(), |capability| offer.info().caps & capability != 0);
    // Over shared memory the target does the copy, and nothing that the initiator closes stops it
    // from writing to a buffer that has been freed. `lnx` uses `shm` within a host.
    if family == Family::SharedMemory || provider == "lnx" || !has(sys::FI_RMA) {
        return Access::empty();
    }
    // `verbs;ofi_rxm` 1.17 refuses a good key once an overlapping region has been closed.
    if provider.starts_with("verbs") {
        return Access::empty();
    }
    // These advertise atomics, but `net` refuses them, and `ofi_rxd` crashes or hangs.
    if !has(sys::FI_ATOMIC) || provider == "net" || provider.ends_with("ofi_rxd") {
        return Access::READ | Access::WRITE;
    }
    Access::all()
}
