//! One link's state, and the frames that it sends.

use std::collections::VecDeque;
use std::time::Instant;

use slab::Slab;
use weftlink_transport::{Error, Local, Post, Result, SendOptions, Token};

use crate::address::Address;
use crate::fabric::{
    Departure, Destination, Fabric, Frame, LABEL_BYTES, MAX_POSTS_PER_LINK, SHARED_POSTS,
};
use crate::ledger::{Incoming, Outgoing};
use crate::lifeline::Lifeline;
use crate::wire::{Kind, PREFIX_BYTES, Prefix, Record, Tag};

/// A socket takes this much unconfirmed data at once: half of Linux's initial send buffer.
const SOCKET_ROOM: usize = 8 << 10;

/// What a post's completion concerns.
pub(crate) struct Note {
    pub(crate) link: Tag,
    pub(crate) destination: Destination,
    pub(crate) work: Work,
}

pub(crate) enum Work {
    /// With its number, if the completion shows that it will arrive.
    Frame(Option<u32>),
    /// With the notification that has to follow it as a frame.
    Transfer { buffer: Buffer, is_write: bool, notice: Option<u32> },
}

/// Whose memory the provider has for a transfer.
#[derive(Clone, Copy)]
pub(crate) enum Buffer {
    User(Token),
    /// With the post's place among the link's `staged`.
    Slot(usize),
}

/// A transfer whose bytes go by way of a slot. So it can end with its link, even if the provider
/// waits for an answer for ever.
pub(crate) struct Staged {
    pub(crate) token: Token,
    pub(crate) local: Local,
}

/// The other end.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub(crate) destination: Destination,
    pub(crate) tag: Tag,
}

pub(crate) enum State {
    /// The lifeline is connecting.
    Dialling(Box<Address>),
    /// It has said hello.
    Calling(Box<Address>, Destination),
    /// Somebody has connected at this time, and not said hello. The user knows nothing of it.
    Unannounced(Instant),
    Open(Peer),
    /// Nothing more is sent, but frames may still arrive.
    Ending(Box<Ending>),
    Ended(Error),
}

pub(crate) struct Ending {
    pub(crate) cause: Error,
    /// How many frames the peer sent, if it lived to say so.
    pub(crate) expected: Option<u32>,
    /// When it first had no new frame, and the transport's `effort` then.
    pub(crate) quiet_since: Option<(Instant, u64)>,
}

pub(crate) struct Link {
    pub(crate) tag: Tag,
    pub(crate) state: State,
    pub(crate) lifeline: Lifeline,
    pub(crate) outgoing: Outgoing,
    pub(crate) incoming: Incoming,
    /// Posts whose completions have not come.
    pub(crate) in_flight: usize,
    pub(crate) writes_in_flight: usize,
    pub(crate) staged: Slab<Staged>,
    /// Notifications that wait to be sent as frames.
    pub(crate) notices: VecDeque<u32>,
    /// Whether one-sided traffic, which no ledger counts, may be filling the socket.
    pub(crate) has_transfers: bool,
    /// Whether something waits for a receipt that has not been asked for.
    pub(crate) must_ask: bool,
    /// Whether it is in the transport's list of links with chores.
    pub(crate) is_listed: bool,
}

impl Link {
    pub(crate) fn new(tag: Tag, state: State, lifeline: Lifeline) -> Self {
        Self {
            tag,
            state,
            lifeline,
            outgoing: Outgoing::new(),
            incoming: Incoming::default(),
            in_flight: 0,
            writes_in_flight: 0,
            staged: Slab::new(),
            notices: VecDeque::new(),
            has_transfers: false,
            must_ask: false,
            is_listed: false,
        }
    }

    /// `None` while the link is being made.
    pub(crate) fn peer(&self) -> Result<Option<Peer>> {
        match &self.state {
            State::Open(peer) => Ok(Some(*peer)),
            State::Ending(ending) => Err(ending.cause.clone()),
            State::Ended(cause) => Err(cause.clone()),
            _ => Ok(None),
        }
    }

    /// However many posts wait for other peers, it gets one.
    pub(crate) fn has_room(&self, fabric: &Fabric<Note>) -> bool {
        self.in_flight == 0
            || self.in_flight < MAX_POSTS_PER_LINK && fabric.awaited_posts < SHARED_POSTS
    }

    /// The tokens of the unfinished posts whose buffers the provider does not have.
    pub(crate) fn abandon_posts(&mut self) -> impl Iterator<Item = Token> {
        self.outgoing.take_all_tokens().chain(self.staged.drain().map(|post| post.token))
    }

    pub(crate) fn say_goodbye(&self) {
        if matches!(self.state, State::Open(_) | State::Calling(..)) {
            let (sent, received) = (self.outgoing.next(), self.incoming.received());
            self.lifeline.say(&Record::Goodbye { sent, received });
        }
    }

    /// Sends a numbered frame.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        fabric: &mut Fabric<Note>,
        peer: Peer,
        kind: Kind,
        [header, payload]: [&[u8]; 2],
        options: SendOptions,
    ) -> Result<Post> {
        if self.outgoing.is_full() || !self.has_room(fabric) {
            return Ok(Post::Busy);
        }
        let (departure, sequence) = (fabric.profile.departure, self.outgoing.next());
        let len = LABEL_BYTES + PREFIX_BYTES + header.len() + payload.len();
        if self.in_flight >= fabric.profile.max_long_posts && len > fabric.profile.max_inject {
            return Ok(Post::Busy);
        }
        let token = options.token.filter(|_| departure != Departure::OnInject);
        let may_be_staged = departure == Departure::ThroughSocket
            && (self.has_transfers || self.outgoing.unconfirmed_bytes() + len > SOCKET_ROOM);
        let must_ask = self.must_ask || may_be_staged && token.is_some();
        let wants_receipt = must_ask && !options.more || self.outgoing.is_receipt_due();
        let received = self.incoming.received();
        let prefix = Prefix { kind, wants_receipt, to: peer.tag, sequence, received }.encode();
        let frame = Frame { label: peer.tag.nonce, parts: [&prefix, header, payload] };
        let was_taken = if departure == Departure::OnInject {
            fabric.inject(peer.destination, frame)?
        } else {
            self.post(fabric, peer, frame, (!may_be_staged).then_some(sequence))?
        };
        if !was_taken {
            return Ok(Post::Busy);
        }
        self.outgoing.record(len, token);
        self.must_ask = must_ask;
        self.mark_sent(wants_receipt);
        Ok(if token.is_some() { Post::Pending } else { Post::Done })
    }

    #[inline]
    fn post(
        &mut self,
        fabric: &mut Fabric<Note>,
        peer: Peer,
        frame: Frame<'_>,
        sequence: Option<u32>,
    ) -> Result<bool> {
        let note =
            Note { link: self.tag, destination: peer.destination, work: Work::Frame(sequence) };
        let was_taken = fabric.send(peer.destination, frame, note)?;
        self.in_flight += usize::from(was_taken);
        fabric.awaited_posts += usize::from(was_taken);
        Ok(was_taken)
    }

    fn mark_sent(&mut self, wants_receipt: bool) {
        self.incoming.mark_reported();
        if wants_receipt {
            self.outgoing.mark_asked();
            self.must_ask = false;
        }
    }

    /// Whether it has frames of its own to send.
    #[inline]
    pub(crate) fn has_chores(&self) -> bool {
        self.incoming.is_receipt_owed() || self.must_ask || !self.notices.is_empty()
    }

    /// Sends those of them for which there is room.
    pub(crate) fn do_chores(&mut self, fabric: &mut Fabric<Note>, peer: Peer) -> Result<()> {
        while let Some(value) = self.notices.front().map(|value| value.to_le_bytes())
            && self.send(fabric, peer, Kind::Notice, [&value, &[]], SendOptions::default())?
                == Post::Done
        {
            self.notices.pop_front();
        }
        self.must_ask &= self.outgoing.has_unasked();
        if self.incoming.is_receipt_owed() || self.must_ask {
            let prefix = Prefix {
                kind: Kind::Receipt,
                wants_receipt: self.must_ask,
                to: peer.tag,
                sequence: self.outgoing.next().wrapping_sub(1),
                received: self.incoming.received(),
            };
            let frame = Frame { label: peer.tag.nonce, parts: [&prefix.encode(), &[], &[]] };
            let was_taken = if LABEL_BYTES + PREFIX_BYTES <= fabric.profile.max_inject {
                fabric.inject(peer.destination, frame).inspect(|_| fabric.start_queued_post())?
            } else {
                self.post(fabric, peer, frame, None)?
            };
            if was_taken {
                self.mark_sent(prefix.wants_receipt);
            }
        }
        Ok(())
    }
}
