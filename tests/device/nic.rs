//! A stand-in for a NIC that reaches device memory. TCP moves the bytes that lie behind it.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard};

use weftlink::Vendor;
use weftlink_transport::{
    Access, Attributes, Backend, Capabilities, Device, Error, ErrorKind, Event, Header, Key,
    LinkId, Local, Memory, MemoryKind, Options, Post, RegionId, Remote, RemoteId, Result,
    SendOptions, Token, Transport,
};

use crate::runtimes::peer_memory;

#[derive(Default)]
pub(crate) struct State {
    pub(crate) takes_dma_bufs: bool,
    pub(crate) has_module: bool,
    /// How many registrations there have been: of host memory, of dma-bufs, of peer memory.
    pub(crate) registered: [usize; 3],
    pub(crate) regions: usize,
    /// The offset and the length of each write.
    pub(crate) writes: Vec<(usize, usize)>,
}

#[derive(Clone)]
pub(crate) struct Nic {
    tcp: Arc<dyn Backend>,
    state: Arc<Mutex<State>>,
}

impl Nic {
    pub(crate) fn new(takes_dma_bufs: bool, has_module: bool) -> Self {
        let state = Arc::new(Mutex::new(State { takes_dma_bufs, has_module, ..State::default() }));
        Self { tcp: weftlink::find_backends("tcp").unwrap().remove(0), state }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Backend for Nic {
    fn name(&self) -> &str {
        "nic"
    }

    fn devices(&self, _: &Options) -> Result<Vec<Device>> {
        Ok(vec![Device::new("nic0", "")])
    }

    fn open(&self, _: &Device, options: &Options) -> Result<Box<dyn Transport>> {
        let tcp = self.tcp.open_preferred(options)?;
        let mut attributes = tcp.attributes().clone();
        attributes.needs_local_region = true;
        attributes.capabilities -= Capabilities::NEST;
        Ok(Box::new(NicTransport { tcp, nic: self.clone(), attributes, regions: HashMap::new() }))
    }
}

struct Region {
    address: usize,
    len: usize,
    /// Where its bytes are. That is fixed by the registration, so a stale one has the wrong ones.
    backing: usize,
}

struct NicTransport {
    tcp: Box<dyn Transport>,
    nic: Nic,
    attributes: Attributes,
    regions: HashMap<RegionId, Region>,
}

fn behind_dma_buf(file: File, offset: usize, memory: &Memory<'_>) -> *mut u8 {
    let mut words = [0usize; 2];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut words), 0).unwrap();
    assert_eq!(offset % 4096, memory.address.addr() % 4096, "they must agree within a page");
    assert!(offset + memory.len <= words[1], "the range lies outside the dma-buf");
    std::ptr::with_exposed_provenance_mut(words[0] + offset)
}

// SAFETY: only TCP touches memory, which the stand-ins never unmap, and it sees every call that
// ends an access.
unsafe impl Transport for NicTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        self.tcp.address()
    }

    fn reaches(&self, address: &[u8]) -> bool {
        self.tcp.reaches(address)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.tcp.connect(address)
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.tcp.is_drained(link)
    }

    fn disconnect(&mut self, link: LinkId) {
        self.tcp.disconnect(link);
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        self.tcp.send(link, header, payload, options)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.tcp.poll()
    }

    fn maintain(&mut self) -> bool {
        self.tcp.maintain()
    }

    fn remote_access(&self, kind: &MemoryKind<'_>) -> Access {
        match kind {
            MemoryKind::DmaBuf { .. } if !self.nic.state().takes_dma_bufs => Access::empty(),
            // As on verbs, only a registration shows whether there is a module.
            _ => Access::WRITE,
        }
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        let (&Memory { address, len, .. }, mut state) = (memory, self.nic.state());
        let (way, backing) = match memory.kind {
            MemoryKind::DmaBuf { file, offset } => {
                assert!(state.takes_dma_bufs);
                (
                    1,
                    behind_dma_buf(
                        file.try_clone_to_owned().unwrap().into(),
                        offset as usize,
                        memory,
                    ),
                )
            }
            MemoryKind::Cuda(_) => (2, peer_memory(Vendor::Cuda, address, len)),
            MemoryKind::Rocm(_) => (2, peer_memory(Vendor::Rocm, address, len)),
            _ => {
                assert_eq!(weftlink::Gpu::holding(address).unwrap(), None);
                (0, address)
            }
        };
        if way == 2 && !state.has_module {
            return Err(Error::new(ErrorKind::System, "bad address"));
        }
        assert!(!backing.is_null(), "no module could give a NIC this memory");
        let behind = Memory { address: backing, len, kind: MemoryKind::Host };
        // SAFETY: the caller's promise.
        let id = unsafe { self.tcp.register(&behind, access) }?;
        let region = Region { address: address.addr(), len, backing: backing.expose_provenance() };
        self.regions.insert(id, region);
        state.registered[way] += 1;
        state.regions += 1;
        Ok(id)
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.remove(&region).unwrap();
        self.nic.state().regions -= 1;
        self.tcp.deregister(region);
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        self.tcp.export(region, link)
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        self.tcp.import(link, key)
    }

    fn release(&mut self, remote: RemoteId) {
        self.tcp.release(remote);
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        let region = &self.regions[&local.region.unwrap()];
        let within = local.address.addr().checked_sub(region.address).unwrap();
        assert!(within + local.len <= region.len);
        let address = std::ptr::with_exposed_provenance_mut(region.backing + within);
        // SAFETY: the caller's promise.
        let post =
            unsafe { self.tcp.write(Local { address, ..local }, remote, offset, notify, token) };
        if post != Ok(Post::Busy) {
            self.nic.state().writes.push((offset, local.len));
        }
        post
    }
}
