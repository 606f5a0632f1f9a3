//! An open device.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use weftlink_transport::fork::Private;
use weftlink_transport::{Error, ErrorKind, Result};

use super::{Handle, Library, check, make_nonblocking, sys, text};

pub(crate) struct Context {
    _file: Private<BorrowedFd<'static>>,
    handle: Handle<sys::ibv_context>,
    pub(crate) library: &'static Library,
    pub(crate) limits: sys::ibv_device_attr,
    /// The device's folder in sysfs.
    pub(crate) folder: PathBuf,
}

/// What a device reports outside its completion queues.
pub(crate) enum DeviceEvent {
    /// This queue pair will take no more buffers from the shared receive queue.
    LastReceive(u32),
    QueuePairFailed(u32, String),
    /// The device, or a queue that all links share, has failed.
    Fatal(String),
    /// This port has gone down. Links outlast that if it returns in time.
    PortDown(u8),
    Other,
}

impl Context {
    /// Opens every device, and gives each one's name with the outcome.
    pub(crate) fn open_all(library: &'static Library) -> Result<Vec<(String, io::Result<Self>)>> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { library.calls.ibv_get_device_list(&mut count) };
        if list.is_null() {
            let cause = io::Error::last_os_error();
            // That is how a kernel without RDMA answers.
            if cause.raw_os_error() == Some(libc::ENOSYS) {
                return Ok(Vec::new());
            }
            let cause = format_args!("cannot list the RDMA devices: {cause}; check `ibv_devices`");
            return Err(Error::new(ErrorKind::Unavailable, cause));
        }
        // SAFETY: the list has `count` devices, and those that are open outlive it.
        unsafe {
            let open = |&device: &*mut sys::ibv_device| {
                (text((*device).name.as_ptr()), Self::open(library, device))
            };
            let all = std::slice::from_raw_parts(list, count as usize).iter().map(open).collect();
            library.calls.ibv_free_device_list(list);
            Ok(all)
        }
    }

    /// # Safety
    /// The device is in a list that has not been freed.
    unsafe fn open(library: &'static Library, device: *mut sys::ibv_device) -> io::Result<Self> {
        let calls = &library.calls;
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the caller's promise, and the fields are dropped in their order.
        let context = unsafe {
            let handle = Handle::new(calls.ibv_open_device(device), calls.ibv_close_device)?;
            check(calls.ibv_query_device(handle.as_ptr(), &mut limits))?;
            let _file = super::fork::keep_from_children((*handle.as_ptr()).cmd_fd);
            Self {
                _file,
                handle,
                library,
                limits,
                folder: text((*device).ibdev_path.as_ptr()).into(),
            }
        };
        make_nonblocking(context.event_handle())?;
        Ok(context)
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_context {
        self.handle.as_ptr()
    }

    /// The driver's entry points, which the header's inline functions call.
    #[inline]
    pub(super) fn driver(&self) -> &sys::ibv_context_ops {
        // SAFETY: the table is filled in when the device is opened.
        unsafe { &(*self.as_ptr()).ops }
    }

    /// False for iWARP and EFA, whose queue pairs are connected in other ways.
    pub(crate) fn has_infiniband_transport(&self) -> bool {
        // SAFETY: an open context keeps its device.
        unsafe { (*(*self.as_ptr()).device).transport_type == sys::IBV_TRANSPORT_IB }
    }

    pub(crate) fn has_windows(&self) -> bool {
        self.limits.device_cap_flags & sys::IBV_DEVICE_MEM_WINDOW != 0
    }

    pub(crate) fn is_soft_roce(&self) -> bool {
        self.limits.vendor_id == 0xff_ffff
    }

    pub(crate) fn query_port(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        let mut attributes = sys::ibv_port_attr::default();
        let into = (&raw mut attributes).cast();
        // SAFETY: the exported function fills a prefix of the structure.
        check(unsafe { self.library.calls.ibv_query_port(self.as_ptr(), port, into) })?;
        Ok(attributes)
    }

    pub(crate) fn describe_state(&self, state: sys::ibv_port_state) -> String {
        // SAFETY: it gives a static string for any number.
        unsafe { text(self.library.calls.ibv_port_state_str(state)) }
    }

    /// An entry of a port's table and its type, unless the entry is empty.
    pub(crate) fn query_gid(&self, port: u8, index: u8) -> Option<([u8; 16], sys::ibv_gid_type)> {
        let mut entry = sys::ibv_gid_entry::default();
        let (calls, size) = (&self.library.calls, size_of_val(&entry));
        // SAFETY: the entry has that size, and any bytes are a GID.
        unsafe {
            let code = calls._ibv_query_gid_ex(
                self.as_ptr(),
                port.into(),
                index.into(),
                &mut entry,
                0,
                size,
            );
            (code == 0).then_some((entry.gid.raw, entry.gid_type))
        }
    }

    /// Readable while there is a [`next_event`](Self::next_event).
    pub(crate) fn event_handle(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    pub(crate) fn next_event(&self) -> Option<DeviceEvent> {
        let (calls, mut event) = (&self.library.calls, sys::ibv_async_event::default());
        // SAFETY: the event's type says which element it has, and that cannot be destroyed until
        // the event has been acknowledged.
        unsafe {
            check(calls.ibv_get_async_event(self.as_ptr(), &mut event)).ok()?;
            let what = || text(calls.ibv_event_type_str(event.event_type));
            let found = match event.event_type {
                sys::IBV_EVENT_QP_LAST_WQE_REACHED => {
                    DeviceEvent::LastReceive((*event.element.qp).qp_num)
                }
                sys::IBV_EVENT_QP_FATAL
                | sys::IBV_EVENT_QP_REQ_ERR
                | sys::IBV_EVENT_QP_ACCESS_ERR => {
                    DeviceEvent::QueuePairFailed((*event.element.qp).qp_num, what())
                }
                sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR => {
                    DeviceEvent::Fatal(what())
                }
                sys::IBV_EVENT_PORT_ERR => DeviceEvent::PortDown(event.element.port_num as u8),
                _ => DeviceEvent::Other,
            };
            calls.ibv_ack_async_event(&mut event);
            Some(found)
        }
    }
}

/// A protection domain.
pub(crate) struct Domain {
    pub(super) handle: Handle<sys::ibv_pd>,
    pub(crate) context: Arc<Context>,
}

impl Domain {
    pub(crate) fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let calls = &context.library.calls;
        // SAFETY: the context is open, and is kept.
        let handle =
            unsafe { Handle::new(calls.ibv_alloc_pd(context.as_ptr()), calls.ibv_dealloc_pd) }
                .map_err(|cause| Error::system("allocate a protection domain", cause))?;
        Ok(Arc::new(Self { handle, context }))
    }

    pub(super) fn calls(&self) -> &'static sys::Library {
        &self.context.library.calls
    }
}
