//! NCCL's types and constants, under their own names. `layout` checks the types.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_ulong};

macro_rules! c_struct {
    ($type:ident { $($field:ident: $field_type:ty),* $(,)? }) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) struct $type {
            $(pub(crate) $field: $field_type,)*
        }
    };
}
pub(crate) use c_struct;

pub(crate) type Code = c_int;
pub(crate) type Logger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

pub(crate) const ncclSuccess: Code = 0;
pub(crate) const ncclSystemError: Code = 2;
pub(crate) const ncclInternalError: Code = 3;
pub(crate) const ncclInvalidArgument: Code = 4;
pub(crate) const ncclInvalidUsage: Code = 5;
pub(crate) const ncclRemoteError: Code = 6;
pub(crate) const NCCL_NET_HANDLE_MAXSIZE: usize = 128;
pub(crate) const NCCL_NET_MAX_REQUESTS: usize = 32;
pub(crate) const MAX_NET_SIZE: usize = 1 << 30;
pub(crate) const NCCL_PTR_HOST: c_int = 1;
pub(crate) const NCCL_PTR_CUDA: c_int = 2;
pub(crate) const NCCL_PTR_DMABUF: c_int = 4;
pub(crate) const NCCL_NET_DEVICE_HOST: c_int = 0;
pub(crate) const NCCL_NET_DEVICE_INVALID_VERSION: c_int = 0;
pub(crate) const NCCL_NET_ID_UNDEF: i16 = -1;
pub(crate) const NCCL_NET_TRAFFIC_CLASS_UNDEF: c_int = -1;
pub(crate) const NCCL_NET_MAX_DEVS_PER_NIC_V11: usize = 4;
pub(crate) const NCCL_NET_MAX_DEVS_PER_NIC_V12: usize = 8;
pub(crate) const NCCL_LOG_WARN: c_int = 2;
pub(crate) const NCCL_LOG_INFO: c_int = 3;
pub(crate) const NCCL_INIT: c_ulong = 1;
pub(crate) const NCCL_NET: c_ulong = 16;
pub(crate) const NCCL_ALL: c_ulong = !0;

c_struct!(CommConfig { trafficClass: c_int });
c_struct!(MembersV9 { ndevs: c_int, devs: [c_int; NCCL_NET_MAX_DEVS_PER_NIC_V11] });
c_struct!(MembersV12 { ndevs: c_int, devs: [c_int; NCCL_NET_MAX_DEVS_PER_NIC_V12] });

impl From<MembersV12> for MembersV9 {
    fn from(newest: MembersV12) -> Self {
        let devs: [c_int; _] = std::array::from_fn(|index| newest.devs[index]);
        Self { ndevs: newest.ndevs.min(devs.len() as c_int), devs }
    }
}

c_struct!(PropertiesV12 {
    name: *const c_char, pciPath: *const c_char, guid: u64, ptrSupport: c_int, regIsGlobal: c_int,
    forceFlush: c_int, speed: c_int, port: c_int, latency: f32, maxComms: c_int, maxRecvs: c_int,
    netDeviceType: c_int, netDeviceVersion: c_int, vProps: MembersV12, maxP2pBytes: usize,
    maxCollBytes: usize, maxMultiRequestSize: c_int, railId: i16, planeId: i16,
});

/// An earlier version of the properties, which takes its values from the newest. All have the same
/// fields before and after those that differ first.
macro_rules! properties {
    ($type:ident [$($middle:ident),*] { $($field:ident: $field_type:ty),* $(,)? }) => {
        properties!($type {
            name: *const c_char, pciPath: *const c_char, guid: u64, ptrSupport: c_int,
            $($middle: c_int,)*
            speed: c_int, port: c_int, latency: f32, maxComms: c_int, maxRecvs: c_int,
            $($field: $field_type,)*
        });
    };
    ($type:ident { $($field:ident: $field_type:ty,)* }) => {
        c_struct!($type { $($field: $field_type,)* });

        impl From<PropertiesV12> for $type {
            fn from(newest: PropertiesV12) -> Self {
                Self { $($field: newest.$field.into(),)* }
            }
        }
    };
}

properties!(PropertiesV6 [] {});
properties!(PropertiesV7 [] { netDeviceType: c_int, netDeviceVersion: c_int });
properties!(PropertiesV8 [regIsGlobal] { netDeviceType: c_int, netDeviceVersion: c_int });
properties!(PropertiesV9 [regIsGlobal, forceFlush] {
    netDeviceType: c_int, netDeviceVersion: c_int, vProps: MembersV9, maxP2pBytes: usize,
    maxCollBytes: usize,
});
properties!(PropertiesV11 [regIsGlobal, forceFlush] {
    netDeviceType: c_int, netDeviceVersion: c_int, vProps: MembersV9, maxP2pBytes: usize,
    maxCollBytes: usize, maxMultiRequestSize: c_int,
});
