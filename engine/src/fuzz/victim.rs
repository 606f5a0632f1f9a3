//! The endpoint that is spoken to: rank 0 of 3, with a window. It uses the engine correctly.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftlink_transport::fuzz::{Guarded, Input};
use weftlink_transport::{Atomic, MAX_KEY_BYTES};

use super::fabric::{self, Fabric, Settings};
use super::peers::EDGES;
use crate::endpoint::{Card, Members, Place, WindowQuery};
use crate::flight::Record;
use crate::{
    Channel, Combine, Connection, Endpoint, Envelope, Error, History, PastCall, PeerId, PeerName,
    RawBuffer, Result, Selector, SharedEndpoint, Sink, Ticket, Vote,
};

/// The word that says that the window is open lies right behind it, where an overrun would land.
const WINDOW_BYTES: usize = 1024;
const MAX_OPS: usize = 24;
/// Those of a channel's messages and collectives, one of nothing, and that of the first connection.
const CONTEXTS: [u32; 4] = [0, 1, 2, 1 << 31];
/// The first of the edges are the lengths of buffers.
const LENS: usize = 8;
static ZEROS: [u8; EDGES[LENS - 1] as usize] = [0; _];

pub(super) struct Victim {
    // First, so that the endpoint is gone before the buffers.
    shared: SharedEndpoint,
    pub(super) channel: Channel,
    pub(super) fabric: Fabric,
    peers: [PeerId; 2],
    window: (u64, *mut [u8]),
    connection: Option<Connection>,
    unfinished: Vec<(Ticket, Guarded)>,
    /// They are zeroed, and must stay so.
    returned: Vec<Guarded>,
    successes: usize,
    now: Instant,
    pub(super) is_closing: bool,
}

/// One collective has ended, and the next is under way.
struct TwoCalls;

impl History for TwoCalls {
    fn count(&self, _: &Endpoint) -> u64 {
        2
    }

    fn call(&self, _: &Endpoint, number: u64) -> PastCall {
        assert!(number < 2, "collective {number} has not been called");
        PastCall { call: Some((0, "barrier".to_owned())), has_ended: number == 0 }
    }

    fn last_with(&self, _: &Endpoint, _: usize) -> Option<u64> {
        Some(0)
    }

    fn find_mismatch(&self, endpoint: &Endpoint) -> Option<(u64, Error)> {
        let stray = endpoint.waiting(CONTEXTS[1]).find(|it| it.tag < 2 && it.stamp != 0)?;
        Some((stray.tag, Error::Mismatch("another call".to_owned())))
    }
}

/// # Safety
/// As for any kernel.
unsafe fn keep_left(out: *mut u8, left: *const u8, _: *const u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { out.copy_from(left, bytes) };
}

fn buffer_len(input: &mut Input<'_>) -> usize {
    EDGES[input.index(LENS).unwrap_or(0)] as usize
}

impl Victim {
    /// It selects the links to one of its two peers, and the other peer selects its own.
    pub(super) fn new(settings: Settings, selects_for_first: bool) -> Self {
        let (mut endpoint, fabric) = fabric::open(settings);
        let mut ids = [[0; _], [0xff; _], [0; _]];
        ids[2][15] = 1;
        ids.swap(0, selects_for_first.into());
        let (own, rails) = (endpoint.address().clone(), fabric.state().settings.rails);
        let addresses =
            [own.clone(), fabric::address(ids[0], rails), fabric::address(ids[1], rails)];
        let add = |(rank, address)| endpoint.add_peer(address, Some(PeerName::Rank(rank)));
        let ranks = Vec::from_iter(addresses.into_iter().enumerate().map(add));
        let (id, start) = endpoint.open_window(WINDOW_BYTES).unwrap();
        let window = (id, std::ptr::slice_from_raw_parts_mut(start.as_ptr(), WINDOW_BYTES + 8));
        let mut state = fabric.state();
        (state.peers.victim, state.peers.window, state.peers.ids) = (own.id(), id, ids);
        state.lend(window.1);
        drop(state);
        let shared = SharedEndpoint::new(endpoint, Duration::from_secs(30));
        let channel = Channel::new(shared.clone(), CONTEXTS[0], ranks.clone());
        channel.set_history(CONTEXTS[1], Arc::new(TwoCalls));
        Self {
            channel,
            shared,
            fabric,
            peers: [ranks[1], ranks[2]],
            window,
            connection: None,
            unfinished: Vec::new(),
            returned: Vec::new(),
            successes: 0,
            now: Instant::now(),
            is_closing: false,
        }
    }

    /// Lets time pass, and the endpoint do all that it can.
    pub(super) fn settle(&mut self, after: Duration) {
        self.now += after;
        self.shared.with(|endpoint| {
            endpoint.maintain_after(self.now, Duration::ZERO);
            assert!((0..100_000).any(|_| !endpoint.progress()), "it never comes to rest");
            if self.is_closing {
                endpoint.finish_closing();
            }
        });
        for index in (0..self.unfinished.len()).rev() {
            let (ticket, buffer) = &self.unfinished[index];
            let Some(outcome) = self.shared.lock().take(*ticket) else { continue };
            match outcome {
                Ok(outcome) => {
                    assert!(outcome.len <= buffer.contents().len(), "{outcome:?}");
                    self.successes += 1;
                }
                Err(error) => assert!(!error.to_string().is_empty()),
            }
            self.take_back(index);
        }
    }

    fn take_back(&mut self, index: usize) {
        let (_, mut buffer) = self.unfinished.remove(index);
        self.fabric.state().take_back(buffer.raw());
        // SAFETY: its op has ended.
        unsafe { &mut *buffer.raw() }.fill(0);
        self.returned.push(buffer);
    }

    fn post(&mut self, len: usize, post: impl FnOnce(&mut Endpoint, *mut [u8]) -> Result<Ticket>) {
        if self.unfinished.len() + self.returned.len() < MAX_OPS {
            let mut buffer = Guarded::new(len);
            self.fabric.state().lend(buffer.raw());
            let ticket = self.shared.with(|endpoint| post(endpoint, buffer.raw()));
            self.unfinished.push((*ticket.as_ref().unwrap_or(&Ticket::DONE), buffer));
            if ticket.is_err() {
                self.take_back(self.unfinished.len() - 1);
            }
        }
    }

    pub(super) fn send(&mut self, input: &mut Input<'_>) {
        let (to, len) = (input.choice(self.peers), buffer_len(input));
        let envelope =
            Envelope { context: input.choice(CONTEXTS), tag: input.byte().into(), stamp: 0 };
        let [may_batch, receiver_pulls] = input.flags();
        self.post(len, |endpoint, data| {
            endpoint.config_mut().receiver_pulls = receiver_pulls.then_some(true);
            // SAFETY: the buffer is kept until its op has ended.
            unsafe { endpoint.post_send(to, envelope, data, may_batch) }
        });
    }

    pub(super) fn receive(&mut self, input: &mut Input<'_>) {
        let (from, len) = (input.choice(self.peers), buffer_len(input));
        let (context, tag) = (input.choice(CONTEXTS), u64::from(input.byte()));
        let [any_peer, any_tag, combines] = input.flags();
        let (peer, tag) = (Some(from).filter(|_| !any_peer), Some(tag).filter(|_| !any_tag));
        self.post(len, |endpoint, buffer| {
            let with = buffer.cast_const().cast();
            let combine = Combine { kernel: keep_left, with, element: 4, arrival_is_left: true };
            let sink = Sink { buffer, combine: combines.then_some(combine) };
            // SAFETY: as in `send`.
            unsafe { endpoint.post_receive(Selector { peer, context, tag }, sink) }
        });
    }

    pub(super) fn access_a_window(&mut self, input: &mut Input<'_>) {
        let (peer, len) = (input.choice(self.peers), buffer_len(input));
        let (query, len) = input.choice([
            (None, len),
            (Some(WindowQuery::Get), len.max(1)),
            (Some(WindowQuery::Atomic(Atomic::FetchAdd(1))), 0),
            (Some(WindowQuery::Flush), 0),
            (Some(WindowQuery::Attach), MAX_KEY_BYTES),
        ]);
        let place = Place { peer, window: 1, offset: 0 };
        // SAFETY: as in `send`.
        self.post(len, |it, buffer| unsafe {
            it.post_access(place, query, RawBuffer::host(buffer))
        });
    }

    pub(super) fn withdraw(&mut self, input: &mut Input<'_>) {
        let (index, [by_force]) = (input.index(self.unfinished.len()), input.flags());
        let Some(index) = index.filter(|&it| self.unfinished[it].0 != Ticket::DONE) else { return };
        if by_force {
            self.shared.lock().force_end(self.unfinished[index].0);
            self.take_back(index);
        } else {
            self.shared.lock().withdraw(self.unfinished[index].0);
        }
    }

    pub(super) fn abort(&mut self, input: &mut Input<'_>) {
        let (context, first_tag) = (input.choice(CONTEXTS), input.byte().into());
        self.shared.lock().abort_context(context, first_tag, Error::StaleRequest);
    }

    /// Takes the last decision, or joins an agreement. A decision counts as a success.
    pub(super) fn agree(&mut self, input: &mut Input<'_>) {
        let ([starts], mut endpoint) = (input.flags(), self.shared.lock());
        if starts {
            let peers = self.channel.peers().to_vec();
            let ranks = peers.iter().copied().zip(0..).collect();
            let members = Arc::new(Members { peers, ranks });
            endpoint.start_agreement(CONTEXTS[0], members, Vote::default());
        } else if let Some(decision) = endpoint.take_decision(CONTEXTS[0]) {
            assert!(decision.lost.is_sorted_by(|a, b| a < b), "{decision:?}");
            self.successes += 1;
        }
        assert!(endpoint.awaited_in_agreement(CONTEXTS[0]).len() <= self.peers.len());
    }

    /// Does what a wait does before and at its timeout.
    pub(super) fn call_roll(&mut self, input: &mut Input<'_>) {
        let (topic, [again]) = ((CONTEXTS[1], input.choice([0, 1])), input.flags());
        let mut endpoint = self.shared.lock();
        endpoint.call_roll();
        endpoint.have_all_passed(topic, again);
        endpoint.fill_record(&mut Record::default());
        let whereabouts = self.peers.iter().filter_map(|&peer| endpoint.whereabouts(peer));
        for line in whereabouts.chain([endpoint.absentees(topic, &self.peers).1]) {
            assert!(!line.contains(char::is_control), "{line:?}");
        }
    }

    /// Tells the ranks that a call has failed, and perhaps aborts the channel at all of them.
    pub(super) fn fail(&mut self, input: &mut Input<'_>) {
        let ([aborts], mut endpoint) = (input.flags(), self.shared.lock());
        let reason = endpoint.reason_to_give_up("it has to");
        let error = endpoint.check_peer(self.peers[1]).err();
        endpoint.announce_failure(error.as_ref().unwrap_or(&reason));
        if aborts {
            endpoint.abort_everywhere(CONTEXTS[0], reason);
        }
    }

    pub(super) fn dial(&mut self, peer: usize) {
        let selector = Selector { peer: Some(self.peers[peer]), context: 0, tag: None };
        // A peer that is gone is not dialled.
        let _ = self.shared.lock().probe(selector);
    }

    /// Opens a connection to the first peer, or closes the one that is open.
    pub(super) fn connect_or_hang_up(&mut self) {
        let (id, rails) = {
            let state = self.fabric.state();
            (state.peers.ids[0], state.settings.rails)
        };
        let mut endpoint = self.shared.lock();
        if let Some(connection) = self.connection.take() {
            return endpoint.hang_up(connection);
        }
        let ours = endpoint.new_card();
        let theirs = Card { address: fabric::address(id, rails), ..ours };
        self.connection = Some(endpoint.open_connection(ours.context, theirs));
    }

    pub(super) fn start_closing(&mut self) {
        self.shared.lock().start_closing();
        self.is_closing = true;
    }

    /// Checks that it is unharmed, and that all ends with its peers. Returns whether its first peer
    /// had lived, and had finished every operation, at least one of them well.
    pub(super) fn finish(mut self) -> bool {
        self.settle(Duration::ZERO);
        let is_alive = self.shared.lock().check_peer(self.peers[0]).is_ok();
        let has_gone_well = is_alive && self.successes > 0 && self.unfinished.is_empty();
        // SAFETY: the window is open, and the endpoint is at rest.
        let (contents, open_flag) = unsafe { &*self.window.1 }.split_at(WINDOW_BYTES);
        assert_eq!(open_flag, 1u64.to_le_bytes(), "a write landed behind the window");
        if !self.fabric.state().peers.has_proved {
            assert!(contents == &ZEROS[..WINDOW_BYTES], "a stranger wrote the window");
            assert!(!self.shared.lock().has_waiting() && self.shared.lock().accept().is_none());
        }

        let links = self.fabric.state().links.len();
        (0..links).for_each(|link| self.fabric.state().close(link));
        self.settle(Duration::ZERO);
        self.shared.with(|endpoint| {
            let newcomers = Vec::from_iter(std::iter::from_fn(|| endpoint.accept()));
            self.peers.iter().chain(&newcomers).for_each(|&peer| endpoint.remove_peer(peer));
            // That leaves the receives from any peer.
            endpoint.start_closing();
            endpoint.close_window(self.window.0);
        });
        self.settle(Duration::ZERO);
        assert!(self.unfinished.is_empty(), "an operation has outlived its peer");
        self.fabric.state().assert_is_idle();
        let is_untouched = |it: &Guarded| it.contents() == &ZEROS[..it.contents().len()];
        assert!(self.returned.iter().all(is_untouched), "a buffer was written after its op's end");
        has_gone_well
    }
}
