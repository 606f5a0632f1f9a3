use std::os::fd::BorrowedFd;

use crate::{
    Access, Atomic, Attributes, Error, ErrorKind, Key, Local, Memory, MemoryKind, RegionId, Remote,
    RemoteId, Result,
};

/// The length of every message's header. With a backend's own four bytes and 32 of payload, it
/// fills one cache line.
pub const HEADER_BYTES: usize = 28;

/// A message's header, which means nothing to the transport.
pub type Header = [u8; HEADER_BYTES];

/// The longest [`address`](Transport::address).
pub const MAX_ADDRESS_BYTES: usize = 255;

/// A two-way connection to another transport of the same backend.
///
/// The transport chooses the number and keeps it small, for the engine indexes a table with it.
/// It is used again only after [`disconnect`](Transport::disconnect).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u32);

/// The caller's name for a post, handed back in its [`Event::Completed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// What became of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Post {
    /// It has finished, and no completion follows.
    Done,
    /// It has started. Exactly one [`Event::Completed`] follows, also if the link ends.
    Pending,
    /// Nothing happened. Poll, and try again.
    Busy,
}

/// How to [`send`](Transport::send).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SendOptions {
    /// Asks to be told when the message is on its way. Without a token a send is never
    /// [`Pending`](Post::Pending), and a message that was held back leaves in a later poll.
    pub token: Option<Token>,
    /// More is coming: the transport may hold this message back, to send several at once, until
    /// the next send without the flag or the next poll.
    pub more: bool,
    /// It is part of a stream that the peer is taking now, on a core of its own. So the transport
    /// may be [`Busy`](Post::Busy) early, if a stream is faster with little under way.
    pub paced: bool,
}

impl SendOptions {
    /// These options, and the default of any other.
    #[inline(always)]
    pub const fn new(token: Option<Token>, more: bool) -> Self {
        Self { token, more, paced: false }
    }

    /// The same, with this for the field `paced`.
    #[inline(always)]
    #[must_use]
    pub const fn paced(self, paced: bool) -> Self {
        Self { paced, ..self }
    }
}

/// Something that a [`poll`](Transport::poll) found.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A message. Its bytes are lent until the next call on the transport.
    Message {
        /// The link that carried it.
        link: LinkId,
        /// Its header.
        header: &'a Header,
        /// Its payload, with no particular alignment.
        payload: &'a [u8],
    },
    /// A [`Pending`](Post::Pending) post has ended, and its local buffer is free. Completions come
    /// in any order.
    Completed {
        /// The post's token.
        token: Token,
        /// How it ended.
        result: Result<()>,
    },
    /// All bytes of a peer's notifying [`write`](Transport::write) can be seen here. It has no
    /// order with other writes or with messages.
    Notified {
        /// The link that carried it.
        link: LinkId,
        /// The writer's value.
        value: u32,
    },
    /// A peer has connected. It comes before any other event of that link. Nothing is known of
    /// the peer: the engine authenticates it.
    Accepted {
        /// The new link.
        link: LinkId,
    },
    /// The link could not be made, or has ended. It comes once, after the link's last message.
    /// The caller still has to [`disconnect`](Transport::disconnect).
    Closed {
        /// The link.
        link: LinkId,
        /// Why.
        cause: Error,
    },
}

/// One endpoint on one fabric.
///
/// Delivery is reliable: a message arrives once and whole, or its link closes. Where messages are
/// not [`ORDERED`](crate::Capabilities::ORDERED), less than 64 MiB overtake any one. Payloads and
/// transfers may be empty. No call blocks.
///
/// A post on a link that has ended may fail or be [`Busy`](Post::Busy) until
/// [`Event::Closed`] has been polled, and fails after that; it may also be accepted and lost.
/// An operation may need the *target* to poll.
///
/// # Safety
/// The engine's safe API rests on these promises:
/// - The transport touches only its own memory, registered regions as their [`Access`] allows,
///   and the [`Local`] buffers of unfinished posts, whatever a peer sends.
/// - A capability that it claims holds.
/// - Once it has been dropped, nothing touches any region or buffer, except through a peer's
///   mapping of [shared](MemoryKind::Shared) memory.
/// - No method unwinds because of what a peer sent.
pub unsafe trait Transport: Send {
    /// Its capabilities, limits and costs.
    fn attributes(&self) -> &Attributes;

    /// Opaque bytes, starting with a format version, with which others connect to it.
    fn address(&self) -> &[u8];

    /// Whether a link to this address of the same backend could work, judged without any traffic.
    /// Two transports give the same answer about each other.
    fn reaches(&self, address: &[u8]) -> bool;

    /// Starts a link. Posts on it are [`Busy`](Post::Busy) until it is made, and
    /// [`Event::Closed`] says if it cannot be. A transport can connect to itself.
    ///
    /// # Errors
    /// A malformed address, a lack of resources, or a refusal that is known at once.
    fn connect(&mut self, address: &[u8]) -> Result<LinkId>;

    /// Whether every message and write of the link would still arrive if it were disconnected now.
    /// Polling makes that so, as long as the peer polls too, but no event says when. It is true of
    /// a link that has ended.
    fn is_drained(&mut self, link: LinkId) -> bool;

    /// Ends a link at once and frees its id; the peer sees [`Event::Closed`]. No later event
    /// names the link, but its pending posts still complete. Its imports must still be released;
    /// with [`ABORT`](crate::Capabilities::ABORT) that need not wait for those completions.
    fn disconnect(&mut self, link: LinkId);

    /// Sends a message. Both slices are free again when this returns.
    ///
    /// [`Done`](Post::Done), or the completion, means that the message will arrive with no further
    /// call on this transport. See [`SendOptions::token`] for the exception.
    ///
    /// # Errors
    /// A payload above [`max_payload`](Attributes::max_payload), or a link that has ended.
    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post>;

    /// Sends the first few of these messages, as [`send`](Self::send) does without a token, and
    /// returns how many. 0 is [`Busy`](Post::Busy). With `None` the caller sends them one by one,
    /// which also shows any error, so only a transport that gains from having them together need
    /// do more. An empty list asks whether it does.
    fn send_several(&mut self, link: LinkId, messages: &[(Header, &[u8])]) -> Option<usize> {
        let _ = (link, messages);
        None
    }

    /// Moves data, and returns the next event. No link starves another.
    fn poll(&mut self) -> Option<Event<'_>>;

    /// Does the slow work that a poll may leave out, such as accepting links and noticing deaths.
    /// Later polls give the events. Returns whether it found anything, a wake-up included.
    ///
    /// The engine calls it about once a millisecond while it polls, and after every sleep.
    fn maintain(&mut self) -> bool;

    /// A descriptor to sleep on, if the transport has one. It is the same one every time.
    fn wait_handle(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares to sleep. If it returns true, the [`wait_handle`](Self::wait_handle) becomes
    /// readable when there is any event to poll or to maintain, or room for a post that was
    /// [`Busy`](Post::Busy), until a poll gives an event or [`maintain`](Self::maintain) returns
    /// true. If it returns false, poll again.
    fn arm(&mut self) -> bool {
        false
    }

    /// The one-sided operations that peers can be given on this kind of memory.
    fn remote_access(&self, kind: &MemoryKind<'_>) -> Access {
        let _ = kind;
        Access::empty()
    }

    /// Registers memory. With empty `access` the region serves only as a [`Local`] buffer,
    /// and may outlast its memory's mapping. Regions may overlap.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if `access` exceeds
    /// [`remote_access`](Self::remote_access), or a lack of resources.
    ///
    /// # Safety
    /// The memory must stay valid for `access` until that access has ended: by
    /// [`deregister`](Self::deregister) with [`REVOKE`](crate::Capabilities::REVOKE), by
    /// disconnecting each link that it was exported to with [`ABORT`](crate::Capabilities::ABORT),
    /// or by dropping the transport.
    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        let _ = (memory, access);
        Err(unsupported("register memory"))
    }

    /// Registers memory that lies within `pinned`, a region that was registered with no access.
    /// The new region serves only to be exported, and is deregistered first. So the engine can keep
    /// a buffer pinned between calls, while no key to it outlives one.
    ///
    /// # Errors
    /// As for [`register`](Self::register).
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn register_within(
        &mut self,
        pinned: RegionId,
        memory: &Memory<'_>,
        access: Access,
    ) -> Result<RegionId> {
        let _ = pinned;
        // SAFETY: the caller's promise.
        unsafe { self.register(memory, access) }
    }

    /// Frees a region. It must not be the [`Local`] region of an unfinished post.
    fn deregister(&mut self, region: RegionId) {
        let _ = region;
    }

    /// Makes a key with which the peer of `link` can import the region.
    ///
    /// # Errors
    /// A stale id, or [`Exhausted`](ErrorKind::Exhausted) if too many keys are out.
    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        let _ = (region, link);
        Err(unsupported("export a key"))
    }

    /// Imports a key that the peer of `link` exported. A wrong key may show only on use.
    ///
    /// # Errors
    /// A malformed or wrong key, or [`Unsupported`](ErrorKind::Unsupported) if the system lets
    /// this process do nothing with the region.
    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        let _ = (link, key);
        Err(unsupported("import a key"))
    }

    /// Frees an import that no unfinished post uses.
    fn release(&mut self, remote: RemoteId) {
        let _ = remote;
    }

    /// Copies from `offset` in a peer's region into `local`.
    ///
    /// # Errors
    /// [`Access`](ErrorKind::Access), here or in the completion, which may also close the link.
    /// After a revoked key, `local` holds unspecified bytes.
    ///
    /// # Safety
    /// `local` must be valid for writes, and otherwise unused, until the post has ended or its
    /// link has been aborted.
    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        let _ = (local, remote, offset, token);
        Err(unsupported("read a peer's memory"))
    }

    /// Copies `local` to `offset` in a peer's region, and then gives the peer an
    /// [`Event::Notified`] if `notify` has a value. The end of the post means only that `local`
    /// may be reused: [`flush`](Self::flush) says when the target can see the bytes.
    ///
    /// # Errors
    /// [`Access`](ErrorKind::Access): here, in the completion, or in the next flush. It may also
    /// close the link. A refused write notifies nobody.
    ///
    /// # Safety
    /// `local` must be valid for reads, and unchanged, until the post has ended or its link has
    /// been aborted.
    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        let _ = (local, remote, offset, notify, token);
        Err(unsupported("write a peer's memory"))
    }

    /// Does an atomic operation on the aligned word at `offset`, and puts its earlier value in the
    /// eight bytes of `result`. It is atomic with this backend's other atomics, and need not be
    /// with a CPU's.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn atomic(
        &mut self,
        result: Local,
        remote: RemoteId,
        offset: usize,
        operation: Atomic,
        token: Token,
    ) -> Result<Post> {
        let _ = (result, remote, offset, operation, token);
        Err(unsupported("do atomic operations"))
    }

    /// Ends once the target can see every write posted earlier on the link.
    ///
    /// # Errors
    /// [`Access`](ErrorKind::Access), here or in the completion, if one of those writes was
    /// refused and that has not been reported.
    fn flush(&mut self, link: LinkId, token: Token) -> Result<Post> {
        let _ = (link, token);
        Err(unsupported("flush writes"))
    }
}

fn unsupported(action: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format_args!("this transport cannot {action}"))
}
