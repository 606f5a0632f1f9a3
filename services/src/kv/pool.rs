//! The handle to a pool of pages.

use std::collections::HashSet;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use weftlink_engine::{Error, Result};
use weftlink_memory::Allocation;
use weftlink_memory::device::{DeviceBuffer, Gpu};

use super::book::Offered;
use super::driver::Shared;
use super::session::Exchange;
use super::store::{Extent, Store};
use super::wire::MAX_NAME_BYTES;
use super::{Agent, Layout};

/// Pages that every peer of an [`Agent`] can push to and pull from, by the pool's name.
///
/// It is never a slice, because peers may change it at any time. Reading or writing a page while a
/// transfer uses it gives some mixture of the bytes. Dropping the pool fails its transfers, and
/// returns when nothing touches its memory any more.
pub struct Pool {
    pub(super) shared: Arc<Shared>,
    pub(super) store: Arc<Store>,
}

pub(super) fn check_name(name: &str) -> Result<(), String> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        len => Err(format!("a pool's name has {len} bytes, but must have 1 to {MAX_NAME_BYTES}")),
    }
}

fn all_bytes(layout: &Layout) -> Result<usize> {
    layout.check().map_err(Error::Argument)?;
    Ok(layout.layers * layout.layer_bytes())
}

impl Agent {
    /// Makes a zeroed pool in the host's memory.
    ///
    /// # Errors
    /// [`Error::Argument`] for a name that is taken or a layout that makes no sense, or
    /// [`Error::System`] if the memory cannot be had.
    pub fn allocate(&self, name: &str, layout: &Layout) -> Result<Pool> {
        let len = all_bytes(layout)?;
        let memory = Allocation::new(len)?;
        let extent = Extent { bytes: slice_from_raw_parts_mut(memory.as_ptr(), len), gpu: None };
        // SAFETY: the allocation holds every layer.
        unsafe { self.offer((name, layout), &[extent], Box::new(memory)) }
    }

    /// Makes a zeroed pool in a GPU's memory.
    ///
    /// # Errors
    /// As for [`allocate`](Self::allocate).
    pub fn allocate_on_gpu(&self, gpu: Gpu, name: &str, layout: &Layout) -> Result<Pool> {
        let mut memory = DeviceBuffer::<u8>::zeroed(gpu, all_bytes(layout)?)?;
        let bytes = slice_from_raw_parts_mut(memory.as_mut_ptr(), memory.len());
        // SAFETY: the buffer holds every layer.
        unsafe { self.offer((name, layout), &[Extent { bytes, gpu: Some(gpu) }], Box::new(memory)) }
    }

    /// Makes a pool of the program's own memory. `layers` has the start of each layer, on the host
    /// or on a GPU.
    ///
    /// # Errors
    /// [`Error::Argument`], or [`Error::System`] for a layer that overruns a GPU's allocation.
    ///
    /// # Safety
    /// Each layer has [`Layout::layer_bytes`] bytes, which stay valid for reads and writes until the
    /// pool has been dropped. Peers choose which pages they use, so the program reaches a page only
    /// through the pool, or while it knows that no transfer uses it.
    pub unsafe fn register(&self, name: &str, layout: &Layout, layers: &[*mut u8]) -> Result<Pool> {
        layout.check().map_err(Error::Argument)?;
        if layers.len() != layout.layers {
            let (given, needed) = (layers.len(), layout.layers);
            return Err(Error::Length(format!("{given} pointers were given for {needed} layers")));
        }
        if let Some(layer) = layers.iter().position(|start| start.is_null()) {
            return Err(Error::Argument(format!("the pointer to layer {layer} is null")));
        }
        let extent = |&start: &*mut u8| {
            let bytes = slice_from_raw_parts_mut(start, layout.layer_bytes());
            Ok(Extent { bytes, gpu: Gpu::holding(start)? })
        };
        let extents = layers.iter().map(extent).collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller's promise.
        unsafe { self.offer((name, layout), &extents, Box::new(())) }
    }

    /// # Safety
    /// As for [`Store::new`].
    unsafe fn offer(
        &self,
        (name, layout): (&str, &Layout),
        extents: &[Extent],
        owner: Box<dyn Send + Sync>,
    ) -> Result<Pool> {
        check_name(name).map_err(Error::Argument)?;
        let store = self.shared.with(|endpoint, book| {
            if book.pools.contains_key(name) {
                let cause = format!("there already is a pool named {name:?}; choose another name");
                return Err(Error::Argument(cause));
            }
            // SAFETY: the caller's promise.
            let store = Arc::new(unsafe { Store::new(endpoint, (name, layout), extents, owner) }?);
            let offered = Offered { store: store.clone(), revoked: HashSet::new() };
            book.pools.insert(name.to_owned(), offered);
            Ok(store)
        })?;
        Ok(Pool { shared: self.shared.clone(), store })
    }
}

impl Pool {
    /// What peers call it.
    pub fn name(&self) -> &str {
        &self.store.name
    }

    /// Its shape.
    pub fn layout(&self) -> &Layout {
        &self.store.layout
    }

    /// Where a layer starts, for kernels, or `None` if there is no such layer.
    pub fn layer_ptr(&self, layer: usize) -> Option<*mut u8> {
        self.store.start_of(layer)
    }

    /// Copies a page of a layer, with its planes one after the other.
    ///
    /// # Errors
    /// [`Error::Argument`] if either is out of range, [`Error::Length`] unless `bytes` is as long as
    /// a page, or [`Error::System`] if the GPU fails.
    pub fn read(&self, layer: usize, page: u32, bytes: &mut [u8]) -> Result<()> {
        let runs = self.runs_of(layer, page, bytes.len())?;
        self.shared.locked(|endpoint| self.store.gather(endpoint, (layer, &runs), bytes))
    }

    /// The reverse of [`read`](Self::read).
    ///
    /// # Errors
    /// As for that call.
    pub fn write(&self, layer: usize, page: u32, bytes: &[u8]) -> Result<()> {
        let runs = self.runs_of(layer, page, bytes.len())?;
        self.shared.locked(|endpoint| self.store.scatter(endpoint, (layer, &runs), bytes))
    }

    fn runs_of(&self, layer: usize, page: u32, len: usize) -> Result<Vec<std::ops::Range<usize>>> {
        let (layout, name) = (self.layout(), self.name());
        layout.check_layers(layer, 1, name).map_err(Error::Argument)?;
        layout.check_pages(&[page], name).map_err(Error::Argument)?;
        if len != layout.page_bytes {
            let cause = format!("a page has {} bytes, and the buffer {len}", layout.page_bytes);
            return Err(Error::Length(cause));
        }
        Ok(layout.runs_of(page))
    }

    /// Takes back the pages that peers were to use under this [tag](super::Pages::notify). It fails
    /// their transfers that have it, refuses all later ones, and returns when none touches the pool.
    ///
    /// # Errors
    /// [`Error::Forked`].
    pub fn revoke(&self, tag: u64) -> Result<()> {
        self.shared.with(|_, book| {
            book.pools.get_mut(self.name()).map(|offered| offered.revoked.insert(tag));
            Ok(())
        })?;
        let error = Error::Cancelled(format!("the transfer with the revoked tag {tag}"));
        self.end_transfers(&error, |exchange| exchange.notice_tag() == Some(tag))
    }

    fn end_transfers(&self, error: &Error, is_meant: impl Fn(&Exchange) -> bool) -> Result<()> {
        let is_meant = |it: &Exchange| Arc::ptr_eq(&it.store, &self.store) && is_meant(it);
        self.shared.drive_until(|endpoint, book| {
            let sessions = book.sessions.values_mut();
            sessions.map(|session| session.fail_all(endpoint, error, is_meant)).sum::<usize>() == 0
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let error = Error::Cancelled(format!("a transfer of the dropped pool {:?}", self.name()));
        // These fail only in a forked child, where nothing uses the memory.
        let _ = self.shared.with(|_, book| Ok(book.pools.remove(self.name())));
        let _ = self.end_transfers(&error, |_| true);
        let _ = self.shared.locked(|endpoint| {
            self.store.deregister(endpoint);
            Ok(())
        });
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Pool").field(&self.name()).field(self.layout()).finish()
    }
}
