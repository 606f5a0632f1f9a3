//! The messages between two endpoints. All numbers are little-endian.

use bytemuck::{Pod, Zeroable};
use weftlink_transport::{Header as RawHeader, copy};

const _: () = assert!(cfg!(target_endian = "little") && usize::BITS == 64);

/// The version of these messages, of addresses and of window descriptors.
pub(crate) const VERSION: u8 = 1;

/// What a message is. Each says what its header's `tag` and `stamp`, and its payload, hold.
pub(crate) mod kind {
    /// A whole message: its envelope; its bytes.
    pub(crate) const EAGER: u8 = 1;
    /// Announces a longer one: its envelope; an [`Offer`](super::Offer), then a grant to read it
    /// with, if any. A grant is the name of a link, an offset in a region, and a key to that.
    pub(crate) const OFFER: u8 = 2;
    /// The next bytes of the last offer's eager part: the sender's op, their offset; the bytes.
    pub(crate) const MORE: u8 = 3;
    /// Asks for more: the sender's op, the receiver's, and in `context` the number of a part or 0;
    /// nothing for all the rest, or a [`Span`](super::Span) and a grant to write it with, if any.
    pub(crate) const ACCEPT: u8 = 4;
    /// Bytes that were asked for: the receiver's op, their offset, and in `context` their part;
    /// the bytes.
    pub(crate) const DATA: u8 = 5;
    /// The receiver needs no more: the sender's op, a [`verdict`](super::verdict).
    pub(crate) const DONE: u8 = 6;
    /// The sender takes an offer back: its op.
    pub(crate) const WITHDRAW: u8 = 7;
    /// Only returns credit.
    pub(crate) const CREDIT: u8 = 8;
    /// Ends a context: the first tag that fails, and 1 if it is to be passed on; a cause, which is
    /// an [`Abort`](super::Abort) and then text.
    pub(crate) const ABORT: u8 = 9;
    /// The sender has finished, and says no more.
    pub(crate) const GOODBYE: u8 = 10;
    /// The sender has closed the link of a rail: the link's name; why, as text.
    pub(crate) const RAIL_DOWN: u8 = 11;
    /// On rails, and outside their sequence: the number of the next message that the sender
    /// expects, a [`beat`](super::beat).
    pub(crate) const BEAT: u8 = 12;
    /// Asks whether the keys of a withdrawn op are still in use: that op.
    pub(crate) const HALT: u8 = 13;
    /// Answers it: that op, and 1 if they are.
    pub(crate) const HALTED: u8 = 14;
    /// Closes the connection that has this `context` at the receiver: its context at the sender, and
    /// 1 if it is an answer.
    pub(crate) const HANG_UP: u8 = 15;

    /// Bytes for a window: its id, the offset, and in `context` 1 if they may overtake other
    /// messages; the bytes.
    pub(crate) const PUT: u8 = 16;
    /// Any other use of a window: its id, the offset; a [`Query`](super::Query).
    pub(crate) const QUERY: u8 = 17;
    /// Answers a query: the asker's op, a word, and a [`verdict`](super::verdict) in `context`;
    /// a key, if one was asked for.
    pub(crate) const REPLY: u8 = 18;

    /// A rank seems to have crashed: the two halves of its endpoint's id; a cause.
    pub(crate) const CRASHED: u8 = 19;
    /// A call of the sender's has failed: how many messages it had sent to the receiver by then; a
    /// cause, or nothing once it has carried on.
    pub(crate) const FAILED: u8 = 20;
    /// Asks what the receiver is doing, and how far it is with a collective of this `context`: that
    /// collective's number.
    pub(crate) const ASK: u8 = 21;
    /// Answers it: the same number, and the fingerprint there; a [`Standing`](super::Standing), then
    /// two lines of text.
    pub(crate) const ANSWER: u8 = 22;
    /// A step of an agreement in this `context`: the agreement's number, a [`step`](super::step); a
    /// piece of a [`Motion`](super::Motion) and of the 32-bit ranks that it counts as lost.
    pub(crate) const AGREE: u8 = 23;

    /// Opens a link: a [`Hello`](super::Hello). Every greeting has the version in `context`, and
    /// the speed of the sender's device, as an `f64` of bytes per nanosecond, in `stamp`.
    pub(crate) const HELLO: u8 = 32;
    /// Answers it: the acceptor's nonce, then its MAC.
    pub(crate) const CHALLENGE: u8 = 33;
    /// The connector's MAC.
    pub(crate) const PROOF: u8 = 34;
    /// The endpoint with the lower id chooses this link: a [`Selection`](super::Selection).
    pub(crate) const SELECT: u8 = 35;
    /// The sender has finished, and never used this link.
    pub(crate) const FAREWELL: u8 = 36;
    /// The sender has lost an earlier link to this rank, and takes no other.
    pub(crate) const SHUN: u8 = 37;
}

/// Kinds of `BEAT`. Each does the work of those before it.
pub(crate) mod beat {
    /// It comes on this rail only.
    pub(crate) const ALONE: u64 = 0;
    /// It comes on every rail.
    pub(crate) const ANSWER: u64 = 1;
    /// It comes on every rail, and asks for an answer.
    pub(crate) const QUESTION: u64 = 2;
}

/// Kinds of `AGREE`.
pub(crate) mod step {
    /// More of the payload follows.
    pub(crate) const PIECE: u64 = 0;
    /// A member's vote, or the proposal that it has accepted, for the one that it takes to lead.
    pub(crate) const REPORT: u64 = 1;
    /// The leader has had no report.
    pub(crate) const REMIND: u64 = 2;
    pub(crate) const PROPOSE: u64 = 3;
    pub(crate) const ACCEPT: u64 = 4;
    pub(crate) const DECIDE: u64 = 5;
}

pub(crate) mod verdict {
    pub(crate) const SUCCESS: u8 = 0;
    /// The receive was cancelled, or the window has been dropped.
    pub(crate) const REFUSED: u8 = 1;
    /// The receiver is closing.
    pub(crate) const LEAVING: u8 = 2;
}

/// On the wire: `kind`, a zero byte, `credit`, `sequence`, `tag`, `stamp`, `context`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    pub(crate) kind: u8,
    /// Units of credit that go back to the receiver of this message.
    pub(crate) credit: u16,
    /// Counts the messages of one direction of a link from 0, or after their handshakes those of
    /// all rails together.
    pub(crate) sequence: u32,
    pub(crate) tag: u64,
    pub(crate) stamp: u64,
    pub(crate) context: u32,
}

impl Header {
    #[inline(always)]
    pub(crate) fn new(kind: u8, tag: u64, stamp: u64) -> Self {
        Self { kind, tag, stamp, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn read(raw: &RawHeader) -> Self {
        let ([first, tag, stamp], context) = copy::header_words(raw);
        let (kind, credit, sequence) = (first as u8, (first >> 16) as u16, (first >> 32) as u32);
        Self { kind, credit, sequence, tag, stamp, context }
    }

    #[inline(always)]
    pub(crate) fn write(self, raw: &mut RawHeader) {
        let first =
            u64::from(self.kind) | u64::from(self.credit) << 16 | u64::from(self.sequence) << 32;
        copy::set_header_words(raw, ([first, self.tag, self.stamp], self.context));
    }

    pub(crate) fn to_raw(self) -> RawHeader {
        let mut raw = RawHeader::default();
        self.write(&mut raw);
        raw
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Offer {
    pub(crate) op: u64,
    pub(crate) len: usize,
    /// How much follows at once, without being asked for.
    pub(crate) eager: u32,
    /// 1 if the sender does nothing but poll until the message has gone.
    pub(crate) is_attended: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Span {
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Abort {
    pub(crate) cause: u64,
    /// The rank at fault, or `u64::MAX` for the sender.
    pub(crate) rank: u64,
}

impl Abort {
    pub(crate) const PEER_LOST: u64 = 1;
    pub(crate) const MISMATCH: u64 = 2;
    pub(crate) const ABANDONED: u64 = 3;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Standing {
    pub(crate) state: u32,
    /// Some of the ranks that it is waiting for, and then `u32::MAX`.
    pub(crate) awaited: [u32; 7],
}

impl Standing {
    /// It has no such communicator.
    pub(crate) const UNKNOWN: u32 = 0;
    pub(crate) const NOT_ARRIVED: u32 = 1;
    pub(crate) const UNDER_WAY: u32 = 2;
    pub(crate) const ENDED: u32 = 3;
}

/// One member's word, or all together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Vote {
    /// The result has the bits that every vote has.
    pub all: u64,
    /// The result has the bits that any vote has.
    pub any: u64,
    /// The result is the greatest.
    pub greatest: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Motion {
    /// 0 for a vote, and otherwise one more than the rank that has proposed it.
    pub(crate) ballot: u64,
    pub(crate) vote: Vote,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Query {
    pub(crate) op: u64,
    pub(crate) action: u64,
    pub(crate) operands: [u64; 2],
}

impl Query {
    /// The operand is a length. The answer is `DATA`, or a refusing `REPLY`.
    pub(crate) const GET: u64 = 1;
    pub(crate) const FETCH_ADD: u64 = 2;
    pub(crate) const COMPARE_SWAP: u64 = 3;
    pub(crate) const FLUSH: u64 = 4;
    /// Asks for a key with which to map the window.
    pub(crate) const ATTACH: u64 = 5;
}

pub(crate) type EndpointId = [u8; 16];
pub(crate) type Nonce = [u8; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    pub(crate) connector: EndpointId,
    pub(crate) acceptor: EndpointId,
    pub(crate) nonce: Nonce,
    pub(crate) place: Place,
}

impl Hello {
    /// What both ends call the link, if it is a rail's.
    pub(crate) fn link_name(&self) -> u64 {
        bytemuck::pod_read_unaligned(&self.nonce[..8])
    }
}

/// Which rail a link is for, and how many its two ends have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place([u8; 2]);

impl Place {
    pub(crate) fn new(rail: usize, rails: usize) -> Self {
        Self([rail as u8, rails as u8])
    }

    pub(crate) fn rail(self) -> usize {
        self.0[0].into()
    }

    pub(crate) fn rails(self) -> usize {
        self.0[1].into()
    }
}

/// Keeps a link out of a session that one end has forgotten.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Selection {
    /// The name of the first link that was selected.
    pub(crate) session: u64,
    /// 1 if the other end has used a link of the session.
    pub(crate) is_established: u64,
}

/// A short one is not allocated.
pub(crate) type Payload = smallvec::SmallVec<[u8; 32]>;

/// Splits a payload into its leading `T` and the rest.
pub(crate) fn split<T: Pod>(payload: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = payload.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

/// A payload of `head` and then `rest`.
pub(crate) fn join<T: Pod>(head: &T, rest: &[u8]) -> Payload {
    let mut payload = Payload::from_slice(bytemuck::bytes_of(head));
    payload.extend_from_slice(rest);
    payload
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_that_of_version_1() {
        let mut raw = RawHeader::default();
        Header { kind: 1, credit: 0x302, sequence: 4, tag: 5, stamp: 6, context: 7 }
            .write(&mut raw);
        let expected =
            [1, 0, 2, 3, 4, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0];
        assert_eq!((VERSION, raw), (1, expected));
        let Header { kind, credit, sequence, tag, stamp, context } = Header::read(&raw);
        assert_eq!((kind, credit, sequence, tag, stamp, context), (1, 0x302, 4, 5, 6, 7));
        let sizes = [size_of::<Offer>(), size_of::<Span>(), size_of::<Abort>(), size_of::<Query>()];
        assert_eq!((sizes, size_of::<Hello>(), size_of::<Selection>()), ([24, 16, 16, 32], 50, 16));
        assert_eq!([size_of::<Standing>(), size_of::<Motion>()], [32, 32]);
    }
}
