//! The tables that NCCL looks for, and the shims for the calls whose arguments have changed.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use crate::abi::{
    Code, CommConfig, Logger, MembersV9, MembersV12, PropertiesV6, PropertiesV7, PropertiesV8,
    PropertiesV9, PropertiesV11, PropertiesV12, c_struct,
};
use crate::calls::{self, Out};
use crate::handle::Handle;

/// A function, or the plugin's name.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Entry(*const ());

// SAFETY: it points to code, or to text that never changes.
unsafe impl Sync for Entry {}

/// What a version that offloads nothing to the GPU leaves out.
const ABSENT: *const () = null();

macro_rules! table {
    ($symbol:ident: $type:ident {
        $init:expr, $properties:ty, $listen:expr, $connect:expr, $accept:expr, regMr: $length:ty,
        $isend:expr, $irecv:expr; $($field:ident: $value:expr),* $(,)?
    }) => {
        table!($symbol: $type [
            name: c"Weftlink".as_ptr(),
            init: $init,
            devices: calls::devices,
            getProperties: calls::get_properties::<$properties>,
            listen: $listen,
            connect: $connect,
            accept: $accept,
            regMr: calls::reg_mr::<$length>,
            regMrDmaBuf: calls::reg_mr_dma_buf,
            deregMr: calls::dereg_mr,
            isend: $isend,
            irecv: $irecv,
            iflush: calls::iflush,
            test: calls::test,
            closeSend: calls::close_send,
            closeRecv: calls::close_recv,
            closeListen: calls::close_listen,
            $($field: $value,)*
        ]);
    };
    ($symbol:ident: $type:ident [$($field:ident: $value:expr,)*]) => {
        c_struct!($type { $($field: Entry,)* });

        #[unsafe(no_mangle)]
        static $symbol: $type = $type { $($field: Entry($value as *const ()),)* };
    };
}

table!(ncclNetPlugin_v6: NetV6 {
    init_v6, PropertiesV6, listen_v6, connect_v6, calls::accept, regMr: c_int,
    isend_v6::<c_int>, irecv_v6::<c_int>;
});
table!(ncclNetPlugin_v7: NetV7 {
    init_v6, PropertiesV7, listen_v6, connect_v7, accept_v7, regMr: c_int,
    isend_v6::<c_int>, irecv_v6::<c_int>;
    getDeviceMr: ABSENT, irecvConsumed: ABSENT,
});
table!(ncclNetPlugin_v8: NetV8 {
    init_v6, PropertiesV8, listen_v6, connect_v7, accept_v7, regMr: usize,
    isend_v6::<c_int>, irecv_v6::<c_int>;
    getDeviceMr: ABSENT, irecvConsumed: ABSENT,
});
table!(ncclNetPlugin_v9: NetV9 {
    init_v6, PropertiesV9, listen_v6, connect_v7, accept_v7, regMr: usize,
    isend_v6::<usize>, irecv_v6::<usize>;
    getDeviceMr: ABSENT, irecvConsumed: ABSENT, makeVDevice: make_v_device_v9,
});
table!(ncclNetPlugin_v10: NetV10 {
    init_v10, PropertiesV9, listen_v6, connect_v10, accept_v7, regMr: usize,
    isend_v10, irecv_v10;
    getDeviceMr: ABSENT, irecvConsumed: ABSENT, makeVDevice: make_v_device_v9,
});
table!(ncclNetPlugin_v11: NetV11 {
    init_v11, PropertiesV11, calls::listen, connect_v11, accept_v7, regMr: usize,
    isend_v10, irecv_v10;
    getDeviceMr: ABSENT, irecvConsumed: ABSENT, makeVDevice: make_v_device_v9,
    finalize: calls::finalize, setNetAttr: calls::set_net_attr,
});
table!(ncclNetPlugin_v12: NetV12 {
    init_v11, PropertiesV12, calls::listen, connect_v11, accept_v7, regMr: usize,
    isend_v10, irecv_v10;
    getDeviceMr: ABSENT, irecvConsumed: ABSENT, makeVDevice: make_v_device_v12,
    finalize: calls::finalize, setNetAttr: calls::set_net_attr,
});

/// A profiler's callback or handle, or a place for a handle with which the GPU would do the work.
type Unused = *mut c_void;

extern "C" fn init_v6(logger: Option<Logger>) -> Code {
    calls::init_process(logger)
}

extern "C" fn init_v10(logger: Option<Logger>, _: Unused) -> Code {
    calls::init_process(logger)
}

extern "C" fn init_v11(
    context: Out<'_, Handle>,
    _id: u64,
    config: Option<&CommConfig>,
    logger: Option<Logger>,
    _: Unused,
) -> Code {
    calls::init(context, config, logger)
}

extern "C" fn listen_v6(
    device: c_int,
    ticket: Out<'_, calls::TicketBytes>,
    listener: Out<'_, Handle>,
) -> Code {
    calls::listen(Handle::PROCESS, device, ticket, listener)
}

type Ticket<'a> = Option<&'a mut calls::TicketBytes>;

extern "C" fn connect_v6(device: c_int, ticket: Ticket<'_>, comm: Out<'_, Handle>) -> Code {
    connect_v7(device, ticket, comm, null_mut())
}

extern "C" fn connect_v7(
    device: c_int,
    ticket: Ticket<'_>,
    comm: Out<'_, Handle>,
    _: Unused,
) -> Code {
    calls::connect(Handle::PROCESS, device, ticket, comm)
}

/// Its config comes too late: the comm shares links that have their traffic class already.
extern "C" fn connect_v10(
    device: c_int,
    _config: Unused,
    ticket: Ticket<'_>,
    comm: Out<'_, Handle>,
    _: Unused,
) -> Code {
    calls::connect(Handle::PROCESS, device, ticket, comm)
}

extern "C" fn connect_v11(
    context: Handle,
    device: c_int,
    ticket: Ticket<'_>,
    comm: Out<'_, Handle>,
    _: Unused,
) -> Code {
    calls::connect(context, device, ticket, comm)
}

extern "C" fn accept_v7(listener: Handle, comm: Out<'_, Handle>, _: Unused) -> Code {
    calls::accept(listener, comm)
}

unsafe extern "C" fn isend_v6<Size: calls::Size>(
    comm: Handle,
    data: *mut u8,
    size: Size,
    tag: c_int,
    memory: Handle,
    request: Out<'_, Handle>,
) -> Code {
    // SAFETY: the caller keeps NCCL's contract.
    unsafe { calls::isend(comm, (data, size), tag, memory, request) }
}

unsafe extern "C" fn isend_v10(
    comm: Handle,
    data: *mut u8,
    size: usize,
    tag: c_int,
    memory: Handle,
    _: Unused,
    request: Out<'_, Handle>,
) -> Code {
    // SAFETY: the caller keeps NCCL's contract.
    unsafe { calls::isend(comm, (data, size), tag, memory, request) }
}

unsafe extern "C" fn irecv_v6<Size: calls::Size>(
    comm: Handle,
    count: c_int,
    data: *const *mut u8,
    sizes: *const Size,
    tags: *const c_int,
    memories: *const Handle,
    request: Out<'_, Handle>,
) -> Code {
    // SAFETY: the caller keeps NCCL's contract.
    unsafe { calls::irecv(comm, count, (data, sizes), tags, memories, request) }
}

unsafe extern "C" fn irecv_v10(
    comm: Handle,
    count: c_int,
    data: *const *mut u8,
    sizes: *const usize,
    tags: *const c_int,
    memories: *const Handle,
    _: Unused,
    request: Out<'_, Handle>,
) -> Code {
    // SAFETY: the caller keeps NCCL's contract.
    unsafe { calls::irecv(comm, count, (data, sizes), tags, memories, request) }
}

extern "C" fn make_v_device_v9(device: Out<'_, c_int>, members: Option<&MembersV9>) -> Code {
    calls::make_v_device(device, members.map(|it| (it.ndevs, &it.devs[..])))
}

extern "C" fn make_v_device_v12(device: Out<'_, c_int>, members: Option<&MembersV12>) -> Code {
    calls::make_v_device(device, members.map(|it| (it.ndevs, &it.devs[..])))
}
