//! A transport under observation. It checks every event against the rules that always hold.

use std::collections::{HashMap, HashSet};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::buffer::noise;
use super::lockstep::{Checked, Stop};
use crate::{
    Capabilities, Error, Event, Header, LinkId, Post, Result, SendOptions, Token, Transport,
};

/// A payload starts at one of this many places in the noise.
const PAYLOAD_SHIFTS: usize = 4093;
/// Above this, an id would make the engine's table too large.
const MAX_LINK_ID: u32 = 1 << 16;

/// What has happened on a link.
#[derive(Default)]
pub(super) struct History {
    /// Both ends count their links alike, which shows a message on the wrong one.
    ordinal: u32,
    pub(super) sent: usize,
    received: HashSet<u32>,
    pub(super) notifications: Vec<u32>,
    pub(super) closed: Option<Error>,
}

impl History {
    pub(super) fn received(&self) -> usize {
        self.received.len()
    }
}

pub(super) struct Endpoint {
    pub(super) transport: Box<dyn Transport>,
    links: HashMap<LinkId, History>,
    connected: u32,
    pub(super) accepted: Vec<LinkId>,
    /// With the result, once a post has ended.
    posts: HashMap<Token, Option<Result<()>>>,
    pub(super) pending: usize,
    /// Counts events and accepted posts.
    pub(super) activity: u64,
    noise: Vec<u8>,
    scratch: Vec<u8>,
}

/// A message's header says what its payload is, so that the receiver can check all of it.
fn compose(noise: &[u8], ordinal: u32, number: u32, len: usize) -> (Header, &[u8]) {
    let start = (number as usize * 31 + ordinal as usize * 1009) % PAYLOAD_SHIFTS;
    let mut header: Header = std::array::from_fn(|byte| noise[start / 2 + byte]);
    header[..4].copy_from_slice(&number.to_le_bytes());
    header[4..8].copy_from_slice(&(len as u32).to_le_bytes());
    (header, &noise[start..start + len])
}

impl Endpoint {
    pub(super) fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            noise: noise(0, transport.attributes().max_payload + 1 + PAYLOAD_SHIFTS),
            transport,
            links: HashMap::new(),
            connected: 0,
            accepted: Vec::new(),
            posts: HashMap::new(),
            pending: 0,
            activity: 0,
            scratch: Vec::new(),
        }
    }

    pub(super) fn history(&self, link: LinkId) -> &History {
        &self.links[&link]
    }

    /// The outer error is a broken rule, and the inner one the transport's refusal.
    pub(super) fn connect(&mut self, address: &[u8]) -> Checked<Result<LinkId>> {
        let connected = self.transport.connect(address);
        if let Ok(link) = connected {
            add_link(&mut self.links, link, self.connected)?;
            self.connected += 1;
        }
        Ok(connected)
    }

    pub(super) fn disconnect(&mut self, link: LinkId) {
        self.links.remove(&link);
        self.transport.disconnect(link);
    }

    /// Makes a post with a new token, which it returns unless the post was busy.
    pub(super) fn post(
        &mut self,
        post: impl FnOnce(&mut dyn Transport, Token) -> Result<Post>,
    ) -> Result<Option<Token>> {
        // All 64 bits must survive.
        let token = Token((self.posts.len() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let result = match post(&mut *self.transport, token)? {
            Post::Busy => return Ok(None),
            Post::Done => Some(Ok(())),
            Post::Pending => None,
        };
        self.pending += usize::from(result.is_none());
        self.activity += 1;
        self.posts.insert(token, result);
        Ok(Some(token))
    }

    /// How the post ended, if it has.
    pub(super) fn result(&self, token: Token) -> Option<Result<()>> {
        self.posts[&token].clone()
    }

    /// Fails unless every post so far that has ended was a success.
    pub(super) fn check_posts(&self) -> Checked {
        Ok(self.posts.values().flatten().try_for_each(Clone::clone)?)
    }

    /// Offers the link's next message, from an unaligned buffer that is overwritten at once.
    /// Returns whether it was accepted. The outer error is a broken rule.
    pub(super) fn offer(
        &mut self,
        link: LinkId,
        len: usize,
        style: Style,
    ) -> Checked<Result<bool>> {
        let &History { ordinal, sent, .. } = self.history(link);
        let (header, payload) = compose(&self.noise, ordinal, sent as u32, len);
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.resize(sent % 8, 0);
        scratch.extend_from_slice(&header);
        scratch.extend_from_slice(payload);
        let (header, payload) = scratch[sent % 8..].split_first_chunk().expect("it was appended");
        let send = |transport: &mut dyn Transport, token| {
            transport.send(
                link,
                header,
                payload,
                SendOptions { token, more: style.more, paced: false },
            )
        };
        let accepted = if style.token {
            self.post(|transport, token| send(transport, Some(token))).map(|token| token.is_some())
        } else {
            let answer = send(&mut *self.transport, None);
            ensure!(answer != Ok(Post::Pending), "a send without a token was pending");
            answer.map(|post| post == Post::Done)
        };
        scratch.fill(0);
        self.scratch = scratch;
        if accepted == Ok(true) {
            self.links.entry(link).and_modify(|history| history.sent += 1);
            self.activity += 1;
        }
        Ok(accepted)
    }

    /// Like [`offer`](Self::offer), where any error fails the case.
    pub(super) fn send(&mut self, link: LinkId, len: usize, style: Style) -> Checked<bool> {
        Ok(self.offer(link, len, style)??)
    }

    /// Polls once.
    pub(super) fn poll(&mut self) -> Checked {
        let ordered = self.transport.attributes().capabilities.contains(Capabilities::ORDERED);
        let Some(event) = self.transport.poll() else { return Ok(()) };
        self.activity += 1;
        match event {
            Event::Message { link, header, payload } => {
                let history = open_link(&mut self.links, link, "a message")?;
                let number = u32::from_le_bytes(std::array::from_fn(|byte| header[byte]));
                let len = payload.len();
                ensure!(
                    len <= self.noise.len() - PAYLOAD_SHIFTS
                        && compose(&self.noise, history.ordinal, number, len) == (*header, payload),
                    "a message of {len} bytes arrived corrupt, or on the wrong link"
                );
                let expected = history.received();
                ensure!(history.received.insert(number), "message {number} arrived twice");
                ensure!(
                    !ordered || number as usize == expected,
                    "message {number} arrived out of order, in place of {expected}"
                );
            }
            Event::Completed { token, result } => {
                let post = self.posts.get_mut(&token).filter(|result| result.is_none());
                let not_pending = || Stop::Failed("a post that was not pending completed".into());
                *post.ok_or_else(not_pending)? = Some(result);
                self.pending -= 1;
            }
            Event::Notified { link, value } => {
                open_link(&mut self.links, link, "a notification")?.notifications.push(value);
            }
            Event::Accepted { link } => {
                add_link(&mut self.links, link, self.accepted.len() as u32)?;
                self.accepted.push(link);
            }
            Event::Closed { link, cause } => {
                open_link(&mut self.links, link, "a close")?.closed = Some(cause);
            }
        }
        Ok(())
    }

    /// Whether a sleep on the wait handle would end now.
    pub(super) fn is_woken(&self) -> Checked<bool> {
        let handle = self.transport.wait_handle();
        let handle = handle.ok_or_else(|| Stop::NotOffered("a wait handle".into()))?;
        let now = Timespec { tv_sec: 0, tv_nsec: 0 };
        let mut entry = [PollFd::new(&handle, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut entry, Some(&now)))
            .map_err(|cause| Error::system("poll the wait handle", cause))?;
        Ok(entry[0].revents().contains(PollFlags::IN))
    }
}

/// The options of a send.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub(super) token: bool,
    pub(super) more: bool,
}

impl Style {
    pub(super) const PLAIN: Self = Self { token: false, more: false };
    pub(super) const TOKEN: Self = Self { token: true, more: false };
    pub(super) const MORE: Self = Self { token: false, more: true };
}

fn add_link(links: &mut HashMap<LinkId, History>, link: LinkId, ordinal: u32) -> Checked {
    ensure!(link.0 < MAX_LINK_ID, "{link:?} is not a small number");
    let earlier = links.insert(link, History { ordinal, ..History::default() });
    ensure!(earlier.is_none(), "{link:?} was used again before it was disconnected");
    Ok(())
}

fn open_link<'a>(
    links: &'a mut HashMap<LinkId, History>,
    link: LinkId,
    event: &str,
) -> Checked<&'a mut History> {
    let unknown = || Stop::Failed(format!("{event} names {link:?}, which does not exist"));
    let history = links.get_mut(&link).ok_or_else(unknown)?;
    ensure!(history.closed.is_none(), "{event} came after its link's close");
    Ok(history)
}
