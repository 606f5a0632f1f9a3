//! A backend that breaks one promise of the one it wraps.

use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use weftlink_transport::{
    Access, Atomic, Attributes, Backend, Capabilities, Device, Event, Header, Key, LinkId, Local,
    Memory, MemoryKind, Options, Post, RegionId, Remote, RemoteId, Result, SendOptions, Token,
    Transport,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    None,
    Drops,
    Duplicates,
    Corrupts,
    ClaimsOrder,
    Panics,
    NeverCompletes,
    CompletesTwice,
    ClaimsToBeDrained,
    NeverWakes,
    ArmsRegardless,
    ReadsShort,
    WritesShort,
    NotifiesEarly,
    SkipsFlushes,
    Compares32Bits,
    IgnoresRights,
    IgnoresRevoke,
    IgnoresAbort,
}

pub(crate) struct Faulty(pub(crate) Arc<dyn Backend>, pub(crate) Fault);

impl Backend for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn devices(&self, options: &Options) -> Result<Vec<Device>> {
        self.0.devices(options)
    }

    fn open(&self, device: &Device, options: &Options) -> Result<Box<dyn Transport>> {
        let (inner, fault) = (self.0.open(device, options)?, self.1);
        let mut attributes = inner.attributes().clone();
        if fault == Fault::ClaimsOrder {
            attributes.capabilities |= Capabilities::ORDERED;
        }
        let silent = std::io::pipe().unwrap();
        let (messages, payload, repeat) = (0, Vec::new(), None);
        Ok(Box::new(FaultyTransport {
            inner,
            fault,
            attributes,
            silent,
            messages,
            payload,
            repeat,
        }))
    }
}

struct FaultyTransport {
    inner: Box<dyn Transport>,
    fault: Fault,
    attributes: Attributes,
    silent: (PipeReader, PipeWriter),
    messages: usize,
    payload: Vec<u8>,
    /// The next poll's event, where it repeats the last.
    repeat: Option<Repeat>,
}

enum Repeat {
    Message(LinkId),
    Completion(Token),
}

// SAFETY: it breaks the promises on purpose, and only within the suite's own buffers, which
// outlive it.
unsafe impl Transport for FaultyTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        self.inner.address()
    }

    fn reaches(&self, address: &[u8]) -> bool {
        self.inner.reaches(address)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.inner.connect(address)
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.fault == Fault::ClaimsToBeDrained || self.inner.is_drained(link)
    }

    fn disconnect(&mut self, link: LinkId) {
        if self.fault != Fault::IgnoresAbort {
            self.inner.disconnect(link);
        }
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        self.inner.send(link, header, payload, options)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let link = match self.repeat.take() {
            Some(Repeat::Completion(token)) => {
                return Some(Event::Completed { token, result: Ok(()) });
            }
            Some(Repeat::Message(link)) => link,
            None => match (self.inner.poll()?, self.fault) {
                (Event::Message { link, header, payload }, fault) => {
                    self.messages += 1;
                    self.payload = [header, payload].concat();
                    match fault {
                        _ if self.messages != 100 => {}
                        Fault::Drops => return None,
                        Fault::Duplicates => self.repeat = Some(Repeat::Message(link)),
                        Fault::Corrupts => *self.payload.last_mut().unwrap() ^= 1,
                        Fault::Panics => panic!("on purpose"),
                        _ => {}
                    }
                    link
                }
                (Event::Completed { .. }, Fault::NeverCompletes) => return None,
                (event @ Event::Completed { token, .. }, Fault::CompletesTwice) => {
                    self.repeat = Some(Repeat::Completion(token));
                    return Some(event);
                }
                (Event::Notified { .. } | Event::Closed { .. }, Fault::IgnoresAbort) => {
                    return None;
                }
                (event, _) => return Some(event),
            },
        };
        let (header, payload) = self.payload.split_first_chunk()?;
        Some(Event::Message { link, header, payload })
    }

    fn maintain(&mut self) -> bool {
        self.inner.maintain()
    }

    fn wait_handle(&self) -> Option<BorrowedFd<'_>> {
        match self.fault {
            Fault::NeverWakes => Some(self.silent.0.as_fd()),
            _ => self.inner.wait_handle(),
        }
    }

    fn arm(&mut self) -> bool {
        self.inner.arm() || self.fault == Fault::ArmsRegardless
    }

    fn remote_access(&self, kind: &MemoryKind<'_>) -> Access {
        self.inner.remote_access(kind)
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.register(memory, access | self.extra_rights(memory)) }
    }

    fn deregister(&mut self, region: RegionId) {
        if self.fault != Fault::IgnoresRevoke {
            self.inner.deregister(region);
        }
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        self.inner.export(region, link)
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        let mut remote = self.inner.import(link, key)?;
        if self.fault == Fault::IgnoresRights {
            remote.access -= Access::READ;
        }
        Ok(remote)
    }

    fn release(&mut self, remote: RemoteId) {
        self.inner.release(remote);
    }

    unsafe fn read(
        &mut self,
        mut local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        local.len -= usize::from(self.fault == Fault::ReadsShort && local.len > 4096);
        // SAFETY: the caller's promise.
        unsafe { self.inner.read(local, remote, offset, token) }
    }

    unsafe fn write(
        &mut self,
        mut local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        match self.fault {
            Fault::WritesShort if local.len > 4096 => local.len -= 1,
            Fault::NotifiesEarly => local.len = 0,
            _ => {}
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.write(local, remote, offset, notify, token) }
    }

    unsafe fn atomic(
        &mut self,
        result: Local,
        remote: RemoteId,
        offset: usize,
        mut operation: Atomic,
        token: Token,
    ) -> Result<Post> {
        if let Atomic::CompareSwap { expected, .. } = &mut operation
            && self.fault == Fault::Compares32Bits
        {
            *expected &= u64::from(u32::MAX);
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner.atomic(result, remote, offset, operation, token) }
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Post> {
        if self.fault == Fault::SkipsFlushes {
            Ok(Post::Done)
        } else {
            self.inner.flush(link, token)
        }
    }
}

impl FaultyTransport {
    fn extra_rights(&self, memory: &Memory<'_>) -> Access {
        match self.fault {
            Fault::IgnoresRights => self.inner.remote_access(&memory.kind),
            _ => Access::empty(),
        }
    }
}
