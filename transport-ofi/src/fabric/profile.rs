//! A provider's limits, and what has to be known about it that `fi_info` does not say.

use weftlink_transport::{Access, CostLine};

use super::offer::Offer;
use super::{MAX_POSTS_PER_LINK, Site, sys};

/// A pull keeps its caller until it ends.
const MAX_PULL: usize = 4 << 20;

/// Providers that have to be treated alike, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    /// Any that is not named below
    Hardware,
    /// `tcp` and `net`, alone or under `ofi_rxm`
    Tcp,
    /// `shm`
    SharedMemory,
    /// `sockets` and `udp`, which are meant for testing
    Reference,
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

    /// Whether its domains are the host's network interfaces.
    pub(super) fn runs_on_interfaces(self) -> bool {
        matches!(self, Self::Tcp | Self::Reference)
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
    /// `sockets` only queues a post, and starts one for each read of the completion queue.
    pub(super) queues_posts: bool,
    pub(crate) cost: CostLine,
    pub(crate) max_frame: usize,
    pub(crate) max_inject: usize,
    pub(crate) max_transfer: usize,
    /// How many receives are kept posted.
    pub(super) receives: usize,
    /// How many posts a link may have for a frame above `max_inject` to join them.
    pub(crate) max_long_posts: usize,
    /// How many receives may wait for ever if one peer stops in the midst of its sends.
    pub(super) receives_at_risk: usize,
    /// Whether a frame's label travels as remote completion data, and not before its bytes.
    pub(super) has_label_apart: bool,
    pub(crate) one_sided: Access,
    /// Whether its one-sided operations are reads that end within their call.
    pub(crate) pulls: bool,
    /// Whether that includes reads within this process. After 1.17 those take the other path, where
    /// they crash.
    pub(crate) pulls_from_siblings: bool,
    /// Whether a read or write may never complete once its peer has gone. Such a provider is not
    /// given a user's buffer.
    pub(crate) loses_transfers: bool,
    /// When `ofi_rxm` closes a connection that has its own receives, it frees it, and then posts a
    /// receive to it for each message that it had not yet seen.
    pub(super) must_drain_to_close: bool,
    /// `tcp` under `ofi_rxm` frees a read twice if it is closed while the answer is arriving. Long
    /// frames are fetched by such reads.
    pub(super) cannot_close_in_a_read: bool,
    pub(crate) needs_local_region: bool,
    /// Whether remote completion data has room for both a link and a value.
    pub(crate) has_wide_notifications: bool,
}

impl Profile {
    pub(super) fn of(Site { offer, megabits, .. }: &Site) -> Self {
        let (family, endpoint) = (Family::of(offer), offer.endpoint());
        let max_inject = offer.transmit().inject_size;
        let wire = megabits.map(|speed| f64::from(speed) / 8000.0);
        let line = |fixed_ns, most: f64| CostLine {
            fixed_ns,
            bytes_per_ns: wire.map_or(most, |wire| wire.min(most)),
        };
        let (departure, max_frame, cost) = match family {
            // Larger sends complete in order across all peers, so one dead peer would stop all.
            Family::SharedMemory => (Departure::OnInject, max_inject, line(700.0, 4.0)),
            // Each frame costs system calls, and under `ofi_rxm` a round trip.
            Family::Tcp => (Departure::ThroughSocket, (512 << 10) + 64, line(7_300.0, 3.0)),
            Family::Reference => (Departure::OnCompletion, (64 << 10) + 64, line(20_000.0, 1.0)),
            // The latency is nominal: it ranks the fabric behind verbs and ahead of TCP. Frames are
            // small because their buffers count against `ulimit -l`.
            Family::Hardware => {
                (Departure::OnCompletion, 16 << 10, line(3_000.0, wire.unwrap_or(10.0)))
            }
        };
        let max_frame = max_frame.min(endpoint.max_msg_size);

        let is_host_only = family == Family::SharedMemory;
        // Only the layout of shared memory changes with the release.
        let release = if is_host_only { offer.library.version() } else { String::new() };
        let (provider, version) = (offer.provider(), endpoint.protocol_version);
        // `tcp` says nothing of a read whose request it could not send, and the layers that make
        // other providers reliable may wait for a closed target for ever. So may EFA.
        let loses_transfers = family == Family::Tcp || provider.contains(';') || provider == "efa";
        let receives = match family {
            Family::Hardware => 64,
            Family::Tcp => 8,
            Family::SharedMemory | Family::Reference => 32,
        };
        // `ofi_rxm` has such a frame fetched, which holds a receive until its sender polls.
        let is_fetched = family == Family::Tcp && provider.ends_with("ofi_rxm");
        let max_long_posts = if is_fetched { 6 } else { MAX_POSTS_PER_LINK };
        let has_wide_data = offer.domain().cq_data_size >= size_of::<u64>();
        let one_sided = one_sided(offer, family);
        let pulls = is_host_only && !one_sided.is_empty();
        Self {
            dialect: format!("{provider}{release} v{version}/{max_frame}"),
            departure,
            is_host_only,
            poll_enters_kernel: matches!(family, Family::Tcp | Family::Reference),
            queues_posts: provider == "sockets",
            cost,
            max_frame,
            max_inject,
            max_transfer: match (loses_transfers, pulls) {
                (true, _) => max_frame,
                (_, true) => MAX_PULL,
                _ => endpoint.max_msg_size,
            },
            receives: receives.min(offer.receive().size).max(1),
            max_long_posts,
            receives_at_risk: match family {
                Family::SharedMemory => 0,
                // A connection brings one frame after the other.
                Family::Tcp | Family::Reference if !provider.contains(';') => 1,
                _ => max_long_posts,
            },
            // This keeps a frame with eight bytes of payload within one cache line of the queue.
            has_label_apart: is_host_only && has_wide_data,
            loses_transfers,
            must_drain_to_close: family == Family::Hardware && provider.ends_with("ofi_rxm"),
            cannot_close_in_a_read: is_fetched,
            one_sided,
            pulls,
            pulls_from_siblings: offer.library.version() == "1.17",
            needs_local_region: offer.needs(sys::FI_MR_LOCAL) && !loses_transfers,
            // `ofi_rxm` crashes if a connection ends in the midst of a write with such data.
            // `cxi` has it only for messages, unless `FI_CXI_ENABLE_WRITEDATA` is set.
            has_wide_notifications: has_wide_data
                && !provider.ends_with("ofi_rxm")
                && provider != "cxi",
        }
    }
}

fn one_sided(offer: &Offer, family: Family) -> Access {
    let (provider, has) = (offer.provider(), |capability| offer.info().caps & capability != 0);
    // Other operations over shared memory are done by the target, and nothing that the initiator
    // closes stops it from writing to a buffer that has been freed. `lnx` uses `shm` within a host.
    if provider == "lnx" || !has(sys::FI_RMA) {
        return Access::empty();
    }
    if family == Family::SharedMemory {
        // Through XPMEM, a read of memory that has been unmapped would be a fault of the reader.
        let can_pull = provider == "shm"
            && offer.needs(sys::FI_MR_VIRT_ADDR)
            && std::env::var_os("FI_SHM_USE_XPMEM").is_none();
        return if can_pull { Access::READ } else { Access::empty() };
    }
    // These advertise atomics, but `net` refuses them, and `ofi_rxd` crashes or hangs.
    if !has(sys::FI_ATOMIC) || provider == "net" || provider.ends_with("ofi_rxd") {
        return Access::READ | Access::WRITE;
    }
    Access::all()
}
