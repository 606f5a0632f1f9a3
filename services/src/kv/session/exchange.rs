//! One transfer, as either of its ends keeps it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weftlink_engine::{Endpoint, Error, PeerId, PeerName};
use weftlink_tracing::events;

use crate::kv::plan::{Plan, Side};
use crate::kv::status::Status;
use crate::kv::store::Store;
use crate::kv::wire::Open;
use crate::kv::{Direction, Layout};

/// An exchange weighs as much as this many of its pages.
pub(super) const OWN_WEIGHT: usize = 1 << 10;

/// Its counts of layers start at its own first one, and none exceeds the one before it here.
pub(in crate::kv) struct Exchange {
    pub(in crate::kv) store: Arc<Store>,
    pub(super) first_layer: usize,
    pub(super) layers: usize,
    pub(super) released: usize,
    pub(super) announced: usize,
    /// Those that have been cut into messages.
    pub(super) cut: usize,
    pub(super) done: usize,

    pub(super) direction: Direction,
    pub(super) side: Side,
    tag: Option<u64>,
    /// Only the end that has started it has one.
    pub(super) status: Option<Arc<Status>>,
    /// Here and at the peer, until they are in the plan.
    pages: [Vec<u32>; 2],
    pub(super) plan: Option<Plan>,
    /// How many have been cut. Each carries its number.
    pub(super) messages: u64,
    /// The destination has said that it has every page.
    pub(super) is_confirmed: bool,
    pub(super) has_failed: bool,
    pub(super) weight: usize,
    pub(super) active_at: Instant,
    /// The `request` of its trace events, if its beginning was traced.
    traced_as: Option<u64>,
}

impl Exchange {
    /// The layers and the pages here have been checked against the store.
    pub(super) fn new(
        (store, first_layer): (&Arc<Store>, usize),
        open: Open,
        status: Option<Arc<Status>>,
    ) -> Self {
        let Open { direction, tag, layers, mut pages, .. } = open;
        let is_source = (direction == Direction::Push) == status.is_some();
        // Whoever starts a push holds its layers back by itself.
        let released = if is_source || status.is_some() { 0 } else { layers };
        if status.is_none() {
            pages.reverse();
        }
        Self {
            store: store.clone(),
            first_layer,
            layers,
            released,
            announced: 0,
            cut: 0,
            done: 0,
            direction,
            side: if is_source { Side::Source } else { Side::Destination },
            tag,
            status,
            weight: OWN_WEIGHT + pages[0].len(),
            pages,
            plan: None,
            messages: 0,
            is_confirmed: false,
            has_failed: false,
            active_at: Instant::now(),
            traced_as: None,
        }
    }

    pub(super) fn make_plan(&mut self, theirs: &Layout) -> Result<(), String> {
        theirs.check_pages(&self.pages[1], "of the peer")?;
        let (mut layouts, mut pages) =
            ([&self.store.layout, theirs], std::mem::take(&mut self.pages));
        if self.side == Side::Destination {
            layouts.reverse();
            pages.reverse();
        }
        self.plan = Some(Plan::new(layouts, pages)?);
        Ok(())
    }

    /// The tag that this end's program is to be notified with.
    pub(in crate::kv) fn notice_tag(&self) -> Option<u64> {
        self.tag.filter(|_| self.status.is_none())
    }

    /// Whether it waits for this end's program to release a layer.
    pub(super) fn is_held(&self) -> bool {
        self.status.is_some()
            && self.plan.is_some()
            && self.done == self.released
            && self.done < self.layers
    }

    pub(super) fn finish_layer(&mut self) {
        (self.done, self.active_at) = (self.done + 1, Instant::now());
        self.status.iter().for_each(|status| status.set_layers_done(self.done));
    }

    pub(super) fn timed_out(&self, timeout: Duration, peer: PeerName) -> Error {
        let Self { done, layers, .. } = self;
        let transfer = format!("a transfer of pool {:?}", self.store.name);
        if self.is_held() {
            return Error::timeout(
                timeout,
                format!("the release of layer {done} of {transfer}"),
                &[],
            );
        }
        let waiting_for =
            format!("{peer} to go on with {transfer}, after {done} of {layers} layers");
        Error::timeout(timeout, waiting_for, &[peer])
    }

    fn operation(&self) -> &'static str {
        match (self.direction, self.status.is_some()) {
            (Direction::Push, true) => "kv_push",
            (Direction::Pull, true) => "kv_pull",
            (Direction::Push, false) => "kv_serve_push",
            (Direction::Pull, false) => "kv_serve_pull",
        }
    }

    #[cold]
    pub(super) fn trace_begin(&mut self, endpoint: &Endpoint, peer: PeerId) {
        static LAST_REQUEST: AtomicU64 = AtomicU64::new(0);
        let whole_pages = self.pages[0].len().saturating_mul(self.store.layout.page_bytes);
        let layer_bytes = self.plan.as_ref().map_or(whole_pages, Plan::layer_bytes);
        events::TensorBegin {
            origin: endpoint.trace_origin(),
            peer: endpoint.trace_rank(peer),
            operation: self.operation(),
            size: layer_bytes.saturating_mul(self.layers) as u64,
            request: *self.traced_as.insert(LAST_REQUEST.fetch_add(1, Relaxed) + 1),
            caller: self.status.as_ref().map_or(0, |_| weftlink_tracing::trace_label()),
        }
        .record();
    }

    pub(super) fn trace_end(&self, endpoint: &Endpoint, peer: PeerId, failed: bool) {
        if let Some(request) = self.traced_as {
            let (origin, peer) = (endpoint.trace_origin(), endpoint.trace_rank(peer));
            let (operation, failed) = (self.operation(), failed.into());
            events::TensorEnd { origin, peer, operation, request, failed }.record();
        }
    }
}
