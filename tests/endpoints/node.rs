//! An endpoint with the buffers that it has been lent.
//!
//! Each buffer is overwritten as soon as its operation has ended, so a late read gives a receiver
//! wrong data, and a late write shows when the node is dropped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftlink_bootstrap::Secret;
use weftlink_engine::{
    Address, Domain, Endpoint, Envelope, Outcome, PeerId, PeerName, Result, Selector,
    SharedEndpoint, Sink, Ticket,
};
use weftlink_transport::{Backend, Options};

use crate::buffer::{Buffer, noise};
use crate::common::named_backend;
use crate::fabric::{Fabric, options};

pub(crate) const SECRET: &str = "the secret of these tests";
pub(crate) const NO_SECRET: &str = "";
/// A node with this setting can make blocking calls.
pub(crate) const WAITS: &str = "WEFTLINK_TEST_WAITS";
/// The context of [`assert_can_send`], which no test uses otherwise.
const CHECK_CONTEXT: u32 = 999;
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// One of a node's operations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op(usize);

struct Lent {
    buffer: Buffer,
    is_receive: bool,
    ticket: Ticket,
    result: Option<Result<Outcome>>,
}

pub(crate) struct Node {
    // First, so that it is gone before the buffers.
    pub(crate) endpoint: SharedEndpoint,
    /// By rank, in a [`job`].
    pub(crate) peers: Vec<PeerId>,
    /// Whether a receive must get the bytes that [`send`](Self::send) makes for the stamp.
    pub(crate) checks_contents: bool,
    lent: Vec<Lent>,
}

impl Node {
    pub(crate) fn new(fabric: Fabric, secret: &str) -> Self {
        // The caller's settings may name devices that another backend lacks.
        let is_tested = named_backend() == Some(fabric.name);
        let options = if is_tested { options() } else { Options::default() };
        Self::on(fabric.backend(), &options, fabric.pulls, secret)
    }

    pub(crate) fn on(
        backend: Arc<dyn Backend>,
        options: &Options,
        pulls: bool,
        secret: &str,
    ) -> Self {
        let secret = Some(secret).filter(|&text| text != NO_SECRET);
        let secret = secret.map(|text| Secret::new(text).unwrap());
        let domain = Domain::new(&[backend], None, secret).unwrap();
        let mut endpoint = domain.open(options).unwrap();
        endpoint.config_mut().receiver_pulls = pulls.then_some(true);
        // Nobody drives its peers while it closes, so it does not wait for them unless it is told to.
        let waits = options.settings.text(WAITS).unwrap().is_some();
        let endpoint = SharedEndpoint::new(endpoint, if waits { PATIENCE } else { Duration::ZERO });
        Self { endpoint, peers: Vec::new(), checks_contents: true, lent: Vec::new() }
    }

    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Endpoint) -> T) -> T {
        // SAFETY: no test moves the endpoint.
        unsafe { self.endpoint.with_endpoint(action) }
    }

    pub(crate) fn address(&self) -> Address {
        self.with(|endpoint| endpoint.address().clone())
    }

    pub(crate) fn add(&self, other: &Self, name: Option<PeerName>) -> PeerId {
        let address = other.address();
        self.with(|endpoint| endpoint.add_peer(address, name))
    }

    pub(crate) fn progress(&self) {
        self.with(Endpoint::progress);
    }

    /// Sends `len` bytes, which follow from the envelope's stamp.
    pub(crate) fn send(&mut self, to: PeerId, envelope: Envelope, len: usize) -> Op {
        let mut buffer = Buffer::new(len);
        buffer.bytes().copy_from_slice(&noise(envelope.stamp, len));
        let may_batch = envelope.stamp % 2 == 1;
        // SAFETY: the node keeps the buffer, untouched, until the operation has ended.
        let posted = self.with(|endpoint| unsafe {
            endpoint.post_send(to, envelope, buffer.bytes(), may_batch)
        });
        self.keep(buffer, false, posted)
    }

    pub(crate) fn receive(&mut self, selector: Selector, capacity: usize) -> Op {
        let mut buffer = Buffer::new(capacity);
        let sink = Sink { buffer: buffer.bytes(), combine: None };
        // SAFETY: as in `send`.
        let posted = self.with(|endpoint| unsafe { endpoint.post_receive(selector, sink) });
        self.keep(buffer, true, posted)
    }

    fn keep(&mut self, mut buffer: Buffer, is_receive: bool, posted: Result<Ticket>) -> Op {
        let (ticket, result) = match posted {
            Ok(ticket) => (ticket, None),
            Err(error) => {
                buffer.reuse();
                (Ticket::DONE, Some(Err(error)))
            }
        };
        self.lent.push(Lent { buffer, is_receive, ticket, result });
        Op(self.lent.len() - 1)
    }

    /// How the operation ended, if it has.
    pub(crate) fn result(&mut self, op: Op) -> Option<Result<Outcome>> {
        let Lent { ticket, ref result, .. } = self.lent[op.0];
        if result.is_none() {
            let result = self.with(|endpoint| endpoint.take(ticket))?;
            let lent = &mut self.lent[op.0];
            if let Ok(Outcome { stamp, len, .. }) = result
                && lent.is_receive
                && self.checks_contents
            {
                assert!(
                    lent.buffer.bytes()[..len] == noise(stamp, len),
                    "message {stamp} is wrong"
                );
            }
            lent.buffer.reuse();
            lent.result = Some(result);
        }
        self.lent[op.0].result.clone()
    }

    pub(crate) fn withdraw(&mut self, op: Op) {
        self.with(|endpoint| endpoint.withdraw(self.lent[op.0].ticket));
    }

    /// Takes the buffer back at once.
    pub(crate) fn force_end(&mut self, op: Op) {
        self.with(|endpoint| endpoint.force_end(self.lent[op.0].ticket));
        let lent = &mut self.lent[op.0];
        lent.buffer.reuse();
        lent.result.get_or_insert(Err(weftlink_engine::Error::StaleRequest));
    }

    /// Checks the buffers of the operations that have ended, and frees them.
    pub(crate) fn free_buffers(&mut self) {
        for lent in self.lent.iter_mut().filter(|lent| lent.result.is_some()) {
            let buffer = std::mem::replace(&mut lent.buffer, Buffer::new(0));
            assert!(buffer.is_untouched(), "a byte changed outside a buffer, or after its end");
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.free_buffers();
        }
    }
}

/// Nodes that all know each other, and have not connected.
pub(crate) fn job<const N: usize>(fabric: Fabric) -> [Node; N] {
    introduce(std::array::from_fn(|_| Node::new(fabric, SECRET)))
}

/// Makes a [`job`] of these nodes.
pub(crate) fn introduce<const N: usize>(mut nodes: [Node; N]) -> [Node; N] {
    for index in 0..N {
        let add = |rank| nodes[index].add(&nodes[rank], Some(PeerName::Rank(rank)));
        nodes[index].peers = (0..N).map(add).collect();
    }
    nodes
}

/// Repeats `step` until it gives a value.
#[track_caller]
pub(crate) fn eventually<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "it did not happen within {PATIENCE:?}");
    }
}

/// Drives every node until an operation of `nodes[owner]` has ended.
#[track_caller]
pub(crate) fn finish(nodes: &mut [Node], owner: usize, op: Op) -> Result<Outcome> {
    eventually(|| {
        nodes.iter().for_each(Node::progress);
        nodes[owner].result(op)
    })
}

/// Passes one message. All that the sender had posted to the receiver has then been announced.
#[track_caller]
pub(crate) fn assert_can_send(nodes: &mut [Node], from: usize, to: (usize, PeerId), len: usize) {
    let envelope = Envelope { context: CHECK_CONTEXT, tag: 0, stamp: len as u64 };
    let send = nodes[from].send(to.1, envelope, len);
    let selector = Selector { peer: None, context: CHECK_CONTEXT, tag: None };
    let receive = nodes[to.0].receive(selector, len);
    finish(nodes, from, send).unwrap();
    assert_eq!(finish(nodes, to.0, receive).unwrap().len, len);
}

/// [`assert_can_send`] between two ranks of a [`job`].
#[track_caller]
pub(crate) fn assert_ranks_can_send(nodes: &mut [Node], from: usize, to: usize, len: usize) {
    let peer = nodes[from].peers[to];
    assert_can_send(nodes, from, (to, peer), len);
}
