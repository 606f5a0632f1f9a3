//! A backend in this process's memory, which makes no system call.
//!
//! A read or a write happens in any transport's poll, as an adapter's happens at any time. So one
//! that the engine has failed to end touches freed memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use weftlink_transport::{
    Access, Attributes, Backend, Capabilities, CostLine, Device, Error, ErrorKind, Event, Header,
    Key, LinkId, Local, Memory, MemoryKind, Options, Post, RegionId, Remote, RemoteId, Result,
    SendOptions, Token, Transport,
};

/// So few messages wait for a transport that a long one cannot leave at once.
const DEPTH: usize = 4;

enum Arrival {
    Message(LinkId, Header, Vec<u8>),
    Other(Event<'static>),
}

struct Transfer {
    link: LinkId,
    local: Local,
    region: u64,
    offset: usize,
    /// With its notification, if it is a write.
    write: Option<Option<u32>>,
    token: Token,
}

#[derive(Default)]
struct Network {
    inboxes: Vec<VecDeque<Arrival>>,
    /// Each end's transport, until it is disconnected. The ends of a link differ in the lowest bit.
    ends: Vec<Option<usize>>,
    regions: BTreeMap<u64, (*mut u8, usize)>,
    regions_made: u64,
    transfers: VecDeque<Transfer>,
}

// SAFETY: its pointers are to regions and local buffers, whose contracts name no thread.
unsafe impl Send for Network {}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the link has ended")
}

fn opposite(link: LinkId) -> LinkId {
    LinkId(link.0 ^ 1)
}

impl Network {
    fn owner(&self, end: LinkId) -> Option<usize> {
        self.ends[end.0 as usize]
    }

    fn tell(&mut self, end: LinkId, event: Event<'static>) {
        if let Some(owner) = self.owner(end) {
            self.inboxes[owner].push_back(Arrival::Other(event));
        }
    }

    fn disconnect(&mut self, link: LinkId) {
        for Transfer { token, .. } in Vec::from_iter(self.take_transfers(link)) {
            self.tell(link, Event::Completed { token, result: Err(closed()) });
        }
        let Some(owner) = self.ends[link.0 as usize].take() else { return };
        self.inboxes[owner].retain(|arrival| match arrival {
            Arrival::Message(named, ..)
            | Arrival::Other(
                Event::Notified { link: named, .. } | Event::Closed { link: named, .. },
            ) => *named != link,
            Arrival::Other(_) => true,
        });
        self.tell(opposite(link), Event::Closed { link: opposite(link), cause: closed() });
    }

    fn take_transfers(&mut self, link: LinkId) -> VecDeque<Transfer> {
        let taken;
        (taken, self.transfers) = self.transfers.drain(..).partition(|it| it.link == link);
        taken
    }

    fn do_a_transfer(&mut self) {
        let Some(transfer) = self.transfers.pop_front() else { return };
        let Transfer { link, local, region, offset, write, token } = transfer;
        let region = self.regions.get(&region).filter(|_| self.owner(opposite(link)).is_some());
        let result = region.ok_or_else(closed).map(|&(start, len)| {
            assert!(offset + local.len <= len);
            let remote = start.wrapping_add(offset);
            let (from, to) =
                if write.is_some() { (local.address, remote) } else { (remote, local.address) };
            // SAFETY: the region is registered, and the post has not ended.
            unsafe { to.copy_from_nonoverlapping(from, local.len) };
        });
        if let (Ok(()), Some(Some(value))) = (&result, write) {
            self.tell(opposite(link), Event::Notified { link: opposite(link), value });
        }
        self.tell(link, Event::Completed { token, result });
    }
}

/// Its transports reach each other.
#[derive(Default)]
pub(crate) struct Fabric {
    network: Arc<Mutex<Network>>,
    has_transfers: bool,
}

impl Fabric {
    pub(crate) fn new(has_transfers: bool) -> Self {
        Self { has_transfers, ..Self::default() }
    }
}

impl Backend for Fabric {
    fn name(&self) -> &str {
        "memory"
    }

    fn devices(&self, _: &Options) -> Result<Vec<Device>> {
        Ok(vec![Device::new("memory", "")])
    }

    fn open(&self, _: &Device, _: &Options) -> Result<Box<dyn Transport>> {
        let mut attributes =
            Attributes::new(32 << 10, CostLine { fixed_ns: 200.0, bytes_per_ns: 5.0 });
        attributes.capabilities = Capabilities::ORDERED;
        attributes.capabilities.set(Capabilities::REVOKE | Capabilities::ABORT, self.has_transfers);
        attributes.one_sided_cost.bytes_per_ns *= 2.0;
        let mut network = self.network.lock().unwrap();
        let address = [network.inboxes.len() as u8];
        network.inboxes.push(VecDeque::new());
        let (network, lent) = (self.network.clone(), Default::default());
        Ok(Box::new(Plug { network, address, attributes, lent }))
    }
}

struct Plug {
    network: Arc<Mutex<Network>>,
    address: [u8; 1],
    attributes: Attributes,
    lent: (Header, Vec<u8>),
}

impl Plug {
    fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }

    fn index(&self) -> usize {
        self.address[0].into()
    }

    fn start(
        &mut self,
        local: Local,
        (remote, offset): (RemoteId, usize),
        write: Option<Option<u32>>,
        token: Token,
    ) -> Result<Post> {
        let (link, region) = (LinkId((remote.0 >> 32) as u32), u64::from(remote.0 as u32));
        let mut network = self.network();
        network.owner(link).ok_or_else(closed)?;
        network.transfers.push_back(Transfer { link, local, region, offset, write, token });
        Ok(Post::Pending)
    }
}

// SAFETY: a transfer happens under the network's lock, and only while its region and link exist.
unsafe impl Transport for Plug {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&self, _: &[u8]) -> bool {
        true
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let mut network = self.network();
        let link = LinkId(network.ends.len() as u32);
        network.ends.extend([Some(self.index()), Some(address[0].into())]);
        network.tell(opposite(link), Event::Accepted { link: opposite(link) });
        Ok(link)
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.network().transfers.iter().all(|transfer| transfer.link != link)
    }

    fn disconnect(&mut self, link: LinkId) {
        self.network().disconnect(link);
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        _: SendOptions,
    ) -> Result<Post> {
        let mut network = self.network();
        let Some(peer) = network.owner(opposite(link)) else { return Ok(Post::Done) };
        if !payload.is_empty() && network.inboxes[peer].len() >= DEPTH {
            return Ok(Post::Busy);
        }
        let message = Arrival::Message(opposite(link), *header, payload.to_vec());
        network.inboxes[peer].push_back(message);
        Ok(Post::Done)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let mut network = self.network();
        let Some(arrival) = network.inboxes[self.index()].pop_front() else {
            network.do_a_transfer();
            return None;
        };
        drop(network);
        Some(match arrival {
            Arrival::Message(link, header, payload) => {
                self.lent = (header, payload);
                Event::Message { link, header: &self.lent.0, payload: &self.lent.1 }
            }
            Arrival::Other(event) => event,
        })
    }

    fn maintain(&mut self) -> bool {
        !self.network().inboxes[self.index()].is_empty()
    }

    fn remote_access(&self, _: &MemoryKind<'_>) -> Access {
        Access::READ | Access::WRITE
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, _: Access) -> Result<RegionId> {
        let network = &mut *self.network();
        network.regions_made += 1;
        network.regions.insert(network.regions_made, (memory.address, memory.len));
        Ok(RegionId(network.regions_made))
    }

    fn deregister(&mut self, region: RegionId) {
        self.network().regions.remove(&region.0);
    }

    fn export(&mut self, region: RegionId, _: LinkId) -> Result<Key> {
        let len = self.network().regions[&region.0].1 as u64;
        Ok(bytemuck::bytes_of(&[region.0, len]).try_into().unwrap())
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        let [region, len]: [u64; 2] = bytemuck::pod_read_unaligned(key);
        let id = RemoteId(u64::from(link.0) << 32 | region);
        Ok(Remote { id, len: len as usize, access: Access::READ | Access::WRITE, mapped: None })
    }

    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        self.start(local, (remote, offset), None, token)
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        self.start(local, (remote, offset), Some(notify), token)
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        let mut network = self.network();
        for end in (0..network.ends.len() as u32).map(LinkId) {
            if network.owner(end) == Some(self.index()) {
                network.disconnect(end);
            }
        }
    }
}
