//! NCCL's types and constants, under their own names. A test holds them to `abi.tsv`.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_ulong};

/// Declares a C struct, and for the tests a list of its fields.
macro_rules! c_struct {
    ($type:ident { $($field:ident: $field_type:ty),* $(,)? }) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) struct $type {
            $(pub(crate) $field: $field_type,)*
        }

        #[cfg(test)]
        impl $type {
            pub(crate) const LAYOUT: $crate::abi::tests::Layout = &[
                ("@sizeof", 0, size_of::<Self>()),
                ("@alignof", 0, align_of::<Self>()),
                $((stringify!($field), std::mem::offset_of!(Self, $field), size_of::<$field_type>()),)*
            ];
        }
    };
}
pub(crate) use c_struct;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(crate) const $name: $type = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64),)*];
    };
}

pub(crate) type Code = c_int;
pub(crate) type Logger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

constants! {
    ncclSuccess: Code = 0;
    ncclSystemError: Code = 2;
    ncclInternalError: Code = 3;
    ncclInvalidArgument: Code = 4;
    ncclInvalidUsage: Code = 5;
    ncclRemoteError: Code = 6;
    NCCL_NET_HANDLE_MAXSIZE: usize = 128;
    NCCL_NET_MAX_REQUESTS: usize = 32;
    MAX_NET_SIZE: usize = 1 << 30;
    NCCL_PTR_HOST: c_int = 1;
    NCCL_PTR_CUDA: c_int = 2;
    NCCL_PTR_DMABUF: c_int = 4;
    NCCL_NET_DEVICE_HOST: c_int = 0;
    NCCL_NET_DEVICE_INVALID_VERSION: c_int = 0;
    NCCL_NET_ID_UNDEF: i16 = -1;
    NCCL_NET_TRAFFIC_CLASS_UNDEF: c_int = -1;
    NCCL_NET_MAX_DEVS_PER_NIC_V11: usize = 4;
    NCCL_NET_MAX_DEVS_PER_NIC_V12: usize = 8;
    NCCL_LOG_WARN: c_int = 2;
    NCCL_LOG_INFO: c_int = 3;
    NCCL_INIT: c_ulong = 1;
    NCCL_NET: c_ulong = 16;
    NCCL_ALL: c_ulong = !0;
}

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

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::versions::*;

    /// Each field's name, offset and size.
    pub(crate) type Layout = &'static [(&'static str, usize, usize)];

    fn rows_of(name: &str) -> Vec<String> {
        let rows = include_str!("../abi.tsv").lines();
        rows.filter_map(|row| row.strip_prefix(name)?.strip_prefix('\t')).map(Into::into).collect()
    }

    #[test]
    fn every_layout_and_constant_is_nccls() {
        let (v9, v11) = (PropertiesV9::LAYOUT, PropertiesV11::LAYOUT);
        let early = [PropertiesV6::LAYOUT, PropertiesV7::LAYOUT, PropertiesV8::LAYOUT];
        let properties = [&early[..], &[v9, v9, v11, PropertiesV12::LAYOUT]].concat();
        let early = [NetV6::LAYOUT, NetV7::LAYOUT, NetV8::LAYOUT, NetV9::LAYOUT];
        let tables = [&early[..], &[NetV10::LAYOUT, NetV11::LAYOUT, NetV12::LAYOUT]].concat();
        let members = [MembersV9::LAYOUT, MembersV9::LAYOUT, MembersV9::LAYOUT, MembersV12::LAYOUT];
        for (family, first, layouts) in [
            ("ncclNet", 6, &tables[..]),
            ("ncclNetProperties", 6, &properties[..]),
            ("ncclNetVDeviceProps", 9, &members[..]),
            ("ncclNetCommConfig", 10, &[CommConfig::LAYOUT; 3][..]),
        ] {
            for (version, layout) in (first..).zip(layouts) {
                let name = format!("{family}_v{version}_t");
                let ours = layout.iter().map(|(field, at, size)| format!("{field}\t{at}\t{size}"));
                assert_eq!(Vec::from_iter(ours), rows_of(&name), "{name}");
            }
        }
        for (name, value) in CONSTANTS {
            assert_eq!(rows_of(&format!("const\t{name}")), [format!("{value}\t-")], "{name}");
        }
    }
}
