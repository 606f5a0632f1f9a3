//! A pool's memory. Peers write it at any time, so it is never a slice, and the CPU touches it only
//! under the endpoint's lock.

use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;

use weftlink_engine::{Claim, Endpoint, RawBuffer, Registration, Result};
use weftlink_memory::device::Gpu;

use super::Layout;

pub(super) struct Store {
    pub(super) name: String,
    pub(super) layout: Layout,
    layers: Vec<Layer>,
    layer_bytes: usize,
    _owner: Box<dyn Send + Sync>,
}

struct Layer {
    start: *mut u8,
    /// Registered, or a NIC would be given each page anew. The engine's cache serves the host's.
    device: Option<(Gpu, Registration)>,
}

// SAFETY: the memory belongs to no thread, and each access holds the endpoint's lock.
unsafe impl Send for Store {}
// SAFETY: as for `Send`.
unsafe impl Sync for Store {}

/// Memory that holds some layers, one after the other.
pub(super) struct Extent {
    pub(super) bytes: *mut [u8],
    pub(super) gpu: Option<Gpu>,
}

impl Store {
    /// # Safety
    /// The layout has been checked, and the extents hold its layers. They stay valid while `owner`
    /// lives, or else for as long as the store is used.
    pub(super) unsafe fn new(
        endpoint: &mut Endpoint,
        (name, layout): (&str, &Layout),
        extents: &[Extent],
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let (name, layout, layer_bytes) = (name.to_owned(), layout.clone(), layout.layer_bytes());
        let mut store = Self { name, layout, layers: Vec::new(), layer_bytes, _owner: owner };
        for &Extent { bytes, gpu } in extents {
            // SAFETY: the caller's promise, and the pool deregisters before it lets the store go.
            let registered = gpu.map(|_| unsafe { endpoint.register(bytes, Claim::Device) });
            let device =
                gpu.zip(registered.transpose().inspect_err(|_| store.deregister(endpoint))?);
            let starts = (0..bytes.len()).step_by(layer_bytes);
            let starts = starts.map(|offset| bytes.cast::<u8>().wrapping_add(offset));
            store.layers.extend(starts.map(|start| Layer { start, device }));
        }
        Ok(store)
    }

    pub(super) fn deregister(&self, endpoint: &mut Endpoint) {
        let registrations = self.layers.iter().filter_map(|layer| layer.device);
        registrations.for_each(|(_, registration)| endpoint.deregister(registration));
    }

    pub(super) fn start_of(&self, layer: usize) -> Option<*mut u8> {
        self.layers.get(layer).map(|layer| layer.start)
    }

    fn bytes(&self, layer: usize, run: &Range<usize>) -> *mut [u8] {
        assert!(run.end <= self.layer_bytes, "a run of checked pages lies within its layer");
        slice_from_raw_parts_mut(self.layers[layer].start.wrapping_add(run.start), run.len())
    }

    pub(super) fn buffer(&self, layer: usize, run: &Range<usize>) -> RawBuffer {
        match self.layers[layer].device {
            Some((_, registration)) => RawBuffer::within(registration, self.bytes(layer, run)),
            None => RawBuffer::host(self.bytes(layer, run)),
        }
    }

    /// Copies runs of a layer into `packed`, which is as long as they are. The endpoint shows that
    /// its lock is held.
    pub(super) fn gather(
        &self,
        _: &mut Endpoint,
        (layer, runs): (usize, &[Range<usize>]),
        mut packed: &mut [u8],
    ) -> Result<()> {
        for run in runs {
            let target;
            (target, packed) = packed.split_at_mut(run.len());
            // SAFETY: both have the run's length, and no slice lies in a pool.
            unsafe {
                self.copy(layer, self.bytes(layer, run).cast(), target.as_mut_ptr(), run.len())
            }?;
        }
        Ok(())
    }

    /// The reverse of [`gather`](Self::gather).
    pub(super) fn scatter(
        &self,
        _: &mut Endpoint,
        (layer, runs): (usize, &[Range<usize>]),
        mut packed: &[u8],
    ) -> Result<()> {
        for run in runs {
            let source;
            (source, packed) = packed.split_at(run.len());
            // SAFETY: as in `gather`.
            unsafe { self.copy(layer, source.as_ptr(), self.bytes(layer, run).cast(), run.len()) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`]. One end is in the layer, and the other on the host.
    unsafe fn copy(&self, layer: usize, from: *const u8, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.layers[layer].device {
                Some((gpu, _)) => gpu.copy(from, to, len)?,
                None => weftlink_transport::copy::bytes(from, to, len),
            }
        }
        Ok(())
    }
}
