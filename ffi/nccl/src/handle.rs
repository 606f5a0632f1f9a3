//! What NCCL is given in place of pointers. A wrong or stale one is then an error, and no crash.

use crate::abi::ncclSystemError;
use crate::failure::{Failure, Result};

pub(crate) const MAX_PORTS: usize = 1 << 12;
const MAX_ENTRIES: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u64)]
pub(crate) enum Kind {
    Context = 1,
    Listener,
    Connector,
    SendComm,
    RecvComm,
    Memory,
    Request,
}

/// From the top: 4 bits of kind, 12 of port, 24 of generation, and 24 of place in a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) u64);

impl Handle {
    pub(crate) const NULL: Self = Self(0);
    /// The context of the versions that have none. No table gives it.
    pub(crate) const PROCESS: Self = Self(u64::MAX);

    #[inline(always)]
    pub(crate) fn is(self, kind: Kind) -> bool {
        self.0 >> 60 == kind as u64
    }

    #[inline(always)]
    pub(crate) fn port(self) -> usize {
        (self.0 >> 48) as usize % MAX_PORTS
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0 as usize % MAX_ENTRIES
    }

    /// The error for a handle that names no `what`.
    #[cold]
    pub(crate) fn refused(self, what: &str) -> Failure {
        match self {
            Self::NULL => Failure::argument(format_args!("the {what} is null")),
            Self(bits) => Failure::argument(format_args!(
                "{bits:#x} is no {what} of this plugin, or it has been closed or has ended"
            )),
        }
    }
}

/// Values by handle. A vacant entry keeps its value's memory, so a warm table allocates nothing.
#[derive(Default)]
pub(crate) struct Table<T> {
    entries: Vec<Entry<T>>,
    vacant: Vec<u32>,
    generation: u64,
}

#[derive(Default)]
struct Entry<T> {
    /// Null while it is vacant.
    handle: Handle,
    value: T,
}

impl<T: Default> Table<T> {
    /// Gives an entry, whose value is the default or what its last user left.
    #[inline(always)]
    pub(crate) fn claim(&mut self, kind: Kind, port: usize) -> Result<(Handle, &mut T)> {
        let index = match self.vacant.pop() {
            Some(index) => index as usize,
            None => self.grow()?,
        };
        self.generation = (self.generation + 1) % (1 << 24);
        let entry = &mut self.entries[index];
        entry.handle = Handle(
            (kind as u64) << 60 | (port as u64) << 48 | self.generation << 24 | index as u64,
        );
        Ok((entry.handle, &mut entry.value))
    }

    #[cold]
    fn grow(&mut self) -> Result<usize> {
        if self.entries.len() == MAX_ENTRIES {
            let cause = format_args!("{MAX_ENTRIES} are open, which is the limit; close some");
            return Err(Failure::new(ncclSystemError, cause));
        }
        self.entries.push(Entry::default());
        Ok(self.entries.len() - 1)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let entry = self.entries.get_mut(handle.index())?;
        (entry.handle == handle && handle != Handle::NULL).then_some(&mut entry.value)
    }

    /// Vacates an entry, and gives its value a last time.
    #[inline(always)]
    pub(crate) fn release(&mut self, handle: Handle) -> Option<&mut T> {
        self.get_mut(handle)?;
        self.vacant.push(handle.index() as u32);
        let entry = &mut self.entries[handle.index()];
        entry.handle = Handle::NULL;
        Some(&mut entry.value)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (Handle, &mut T)> {
        let claimed = self.entries.iter_mut().filter(|entry| entry.handle != Handle::NULL);
        claimed.map(|entry| (entry.handle, &mut entry.value))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.len() == self.vacant.len()
    }
}

/// For the values that have no default.
impl<T> Table<Option<T>> {
    pub(crate) fn insert(&mut self, kind: Kind, port: usize, value: T) -> Result<Handle> {
        let (handle, place) = self.claim(kind, port)?;
        *place = Some(value);
        Ok(handle)
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, handle: Handle) -> Option<&mut T> {
        self.get_mut(handle)?.as_mut()
    }

    pub(crate) fn remove(&mut self, handle: Handle) -> Option<T> {
        self.release(handle)?.take()
    }
}
