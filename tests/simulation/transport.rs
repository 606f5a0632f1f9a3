//! The backend on the simulated network.

use std::collections::VecDeque;

use weftlink_transport::{
    Access, Attributes, Backend, Capabilities, CostLine, Device, Error, ErrorKind, Event, Header,
    Key, LinkId, Local, Memory, MemoryKind, Options, Post, RegionId, Remote, RemoteId, Result,
    SendOptions, Token, Transport,
};

use crate::network::{Arrival, Port, Transfer};
use crate::world;

const MAX_PAYLOAD: usize = 16 << 10;

/// The rails of one rank.
pub(crate) struct Adapter(pub(crate) usize);

impl Backend for Adapter {
    fn name(&self) -> &str {
        "simulated"
    }

    fn devices(&self, _: &Options) -> Result<Vec<Device>> {
        let rails = world::with(|world| world.network.fabric.rails);
        Ok((0..rails).map(|rail| Device::new(rail.to_string(), "")).collect())
    }

    fn open(&self, device: &Device, _: &Options) -> Result<Box<dyn Transport>> {
        let port = (self.0, device.name.parse().unwrap());
        let fabric = world::with(|world| {
            world.network.inboxes.insert(port, VecDeque::new());
            world.network.fabric
        });
        let mut attributes =
            Attributes::new(MAX_PAYLOAD, CostLine { fixed_ns: 1000.0, bytes_per_ns: 5.0 });
        attributes.capabilities.set(Capabilities::ORDERED, fabric.is_ordered);
        attributes
            .capabilities
            .set(Capabilities::REVOKE | Capabilities::ABORT, fabric.has_transfers);
        attributes.needs_local_region = fabric.has_transfers;
        attributes.one_sided_cost.bytes_per_ns *= 2.0;
        let address = [port.0 as u8, port.1 as u8];
        Ok(Box::new(Plug { port, address, attributes, lent: Default::default() }))
    }
}

/// A link's id is the index of its end in the network.
struct Plug {
    port: Port,
    address: [u8; 2],
    attributes: Attributes,
    lent: (Header, Vec<u8>),
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the link has ended")
}

fn transfer(
    remote: RemoteId,
    local: Local,
    offset: usize,
    write: Option<Option<u32>>,
    token: Token,
) -> Post {
    let (end, region) = ((remote.0 >> 32) as usize, remote.0 as u32 as u64);
    world::with(|world| {
        world.start_transfer(end, Transfer { local, region, offset, write, token })
    });
    Post::Pending
}

// SAFETY: a transfer happens at one instant, and only if its region and its link are still there.
unsafe impl Transport for Plug {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&self, address: &[u8]) -> bool {
        address[1] == self.address[1]
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let to = (address[0].into(), address[1].into());
        Ok(LinkId(world::with(|world| world.connect(self.port, to)) as u32))
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        world::with(|world| {
            let end = &world.network.ends[link.0 as usize];
            end.is_closed || end.travelling == 0
        })
    }

    fn disconnect(&mut self, link: LinkId) {
        world::with(|world| world.disconnect(link.0 as usize));
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        _: SendOptions,
    ) -> Result<Post> {
        assert!(payload.len() <= MAX_PAYLOAD);
        world::with(|world| match &world.network.ends[link.0 as usize] {
            end if end.is_closed => Err(closed()),
            end if end.unread >= world.network.fabric.depth => Ok(Post::Busy),
            _ => {
                world.send(link.0 as usize, *header, payload.to_vec());
                Ok(Post::Done)
            }
        })
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        world::yield_turn(None);
        let (end, arrival) = world::with(|world| {
            loop {
                let (end, arrival) = world.network.inboxes.get_mut(&self.port)?.pop_front()?;
                if matches!(arrival, Arrival::Message(..)) {
                    world.network.ends[end ^ 1].unread -= 1;
                    world.wake(world.network.ends[end ^ 1].port.0);
                }
                if !world.network.ends[end].is_disconnected
                    || matches!(arrival, Arrival::Completed(..))
                {
                    return Some((end, arrival));
                }
            }
        })?;
        let link = LinkId(end as u32);
        Some(match arrival {
            Arrival::Accepted => Event::Accepted { link },
            Arrival::Message(header, payload) => {
                self.lent = (header, payload);
                Event::Message { link, header: &self.lent.0, payload: &self.lent.1 }
            }
            Arrival::Notified(value) => Event::Notified { link, value },
            Arrival::Completed(token, is_done) => {
                Event::Completed { token, result: is_done.then_some(()).ok_or_else(closed) }
            }
            Arrival::Closed => Event::Closed { link, cause: closed() },
        })
    }

    fn maintain(&mut self) -> bool {
        world::with(|world| !world.network.inboxes[&self.port].is_empty())
    }

    fn remote_access(&self, _: &MemoryKind<'_>) -> Access {
        if self.attributes.needs_local_region {
            Access::READ | Access::WRITE
        } else {
            Access::empty()
        }
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, _: Access) -> Result<RegionId> {
        world::with(|world| {
            world.network.regions_made += 1;
            world.network.regions.insert(world.network.regions_made, (memory.address, memory.len));
            Ok(RegionId(world.network.regions_made))
        })
    }

    fn deregister(&mut self, region: RegionId) {
        world::with(|world| world.network.regions.remove(&region.0));
    }

    fn export(&mut self, region: RegionId, _: LinkId) -> Result<Key> {
        let len = world::with(|world| world.network.regions[&region.0].1);
        Ok(bytemuck::bytes_of(&[region.0, len as u64]).try_into().unwrap())
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        let [region, len]: [u64; 2] = bytemuck::pod_read_unaligned(key);
        let (id, access) =
            (RemoteId(u64::from(link.0) << 32 | region), Access::READ | Access::WRITE);
        Ok(Remote { id, len: len as usize, access, mapped: None })
    }

    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        Ok(transfer(remote, local, offset, None, token))
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        Ok(transfer(remote, local, offset, Some(notify), token))
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        world::with(|world| {
            world.network.inboxes.remove(&self.port);
            for end in 0..world.network.ends.len() {
                if world.network.ends[end].port == self.port
                    && !world.network.ends[end].is_disconnected
                {
                    world.disconnect(end);
                }
            }
        });
    }
}
