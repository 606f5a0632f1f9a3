//! Holds our declarations to the layouts that were measured from the headers of NCCL 2.30.7.

use crate::abi::*;
use crate::versions::*;

const fn size_of_field<T, Field>(_: fn(&T) -> &Field) -> usize {
    size_of::<Field>()
}

/// A type's size and alignment, and each field's offset and size.
macro_rules! layouts {
    ($($type:ident ($size:literal, $align:literal) {
        $($field:ident: $offset:literal + $bytes:literal,)*
    })*) => {$(
        const _: () = {
            assert!(size_of::<$type>() == $size && align_of::<$type>() == $align);
            $(
                assert!(std::mem::offset_of!($type, $field) == $offset);
                assert!(size_of_field(|it: &$type| &it.$field) == $bytes);
            )*
        };
    )*};
}

layouts! {
    CommConfig (4, 4) {
        trafficClass: 0 + 4,
    }
    MembersV9 (20, 4) {
        ndevs: 0 + 4, devs: 4 + 16,
    }
    MembersV12 (36, 4) {
        ndevs: 0 + 4, devs: 4 + 32,
    }
    PropertiesV6 (48, 8) {
        name: 0 + 8, pciPath: 8 + 8, guid: 16 + 8, ptrSupport: 24 + 4, speed: 28 + 4, port: 32 + 4,
        latency: 36 + 4, maxComms: 40 + 4, maxRecvs: 44 + 4,
    }
    PropertiesV7 (56, 8) {
        name: 0 + 8, pciPath: 8 + 8, guid: 16 + 8, ptrSupport: 24 + 4, speed: 28 + 4, port: 32 + 4,
        latency: 36 + 4, maxComms: 40 + 4, maxRecvs: 44 + 4, netDeviceType: 48 + 4,
        netDeviceVersion: 52 + 4,
    }
    PropertiesV8 (64, 8) {
        name: 0 + 8, pciPath: 8 + 8, guid: 16 + 8, ptrSupport: 24 + 4, regIsGlobal: 28 + 4,
        speed: 32 + 4, port: 36 + 4, latency: 40 + 4, maxComms: 44 + 4, maxRecvs: 48 + 4,
        netDeviceType: 52 + 4, netDeviceVersion: 56 + 4,
    }
    PropertiesV9 (104, 8) {
        name: 0 + 8, pciPath: 8 + 8, guid: 16 + 8, ptrSupport: 24 + 4, regIsGlobal: 28 + 4,
        forceFlush: 32 + 4, speed: 36 + 4, port: 40 + 4, latency: 44 + 4, maxComms: 48 + 4,
        maxRecvs: 52 + 4, netDeviceType: 56 + 4, netDeviceVersion: 60 + 4, vProps: 64 + 20,
        maxP2pBytes: 88 + 8, maxCollBytes: 96 + 8,
    }
    PropertiesV11 (112, 8) {
        name: 0 + 8, pciPath: 8 + 8, guid: 16 + 8, ptrSupport: 24 + 4, regIsGlobal: 28 + 4,
        forceFlush: 32 + 4, speed: 36 + 4, port: 40 + 4, latency: 44 + 4, maxComms: 48 + 4,
        maxRecvs: 52 + 4, netDeviceType: 56 + 4, netDeviceVersion: 60 + 4, vProps: 64 + 20,
        maxP2pBytes: 88 + 8, maxCollBytes: 96 + 8, maxMultiRequestSize: 104 + 4,
    }
    PropertiesV12 (128, 8) {
        name: 0 + 8, pciPath: 8 + 8, guid: 16 + 8, ptrSupport: 24 + 4, regIsGlobal: 28 + 4,
        forceFlush: 32 + 4, speed: 36 + 4, port: 40 + 4, latency: 44 + 4, maxComms: 48 + 4,
        maxRecvs: 52 + 4, netDeviceType: 56 + 4, netDeviceVersion: 60 + 4, vProps: 64 + 36,
        maxP2pBytes: 104 + 8, maxCollBytes: 112 + 8, maxMultiRequestSize: 120 + 4, railId: 124 + 2,
        planeId: 126 + 2,
    }
    NetV6 (136, 8) {
        name: 0 + 8, init: 8 + 8, devices: 16 + 8, getProperties: 24 + 8, listen: 32 + 8,
        connect: 40 + 8, accept: 48 + 8, regMr: 56 + 8, regMrDmaBuf: 64 + 8, deregMr: 72 + 8,
        isend: 80 + 8, irecv: 88 + 8, iflush: 96 + 8, test: 104 + 8, closeSend: 112 + 8,
        closeRecv: 120 + 8, closeListen: 128 + 8,
    }
    NetV7 (152, 8) {
        name: 0 + 8, init: 8 + 8, devices: 16 + 8, getProperties: 24 + 8, listen: 32 + 8,
        connect: 40 + 8, accept: 48 + 8, regMr: 56 + 8, regMrDmaBuf: 64 + 8, deregMr: 72 + 8,
        isend: 80 + 8, irecv: 88 + 8, iflush: 96 + 8, test: 104 + 8, closeSend: 112 + 8,
        closeRecv: 120 + 8, closeListen: 128 + 8, getDeviceMr: 136 + 8, irecvConsumed: 144 + 8,
    }
    NetV8 (152, 8) {
        name: 0 + 8, init: 8 + 8, devices: 16 + 8, getProperties: 24 + 8, listen: 32 + 8,
        connect: 40 + 8, accept: 48 + 8, regMr: 56 + 8, regMrDmaBuf: 64 + 8, deregMr: 72 + 8,
        isend: 80 + 8, irecv: 88 + 8, iflush: 96 + 8, test: 104 + 8, closeSend: 112 + 8,
        closeRecv: 120 + 8, closeListen: 128 + 8, getDeviceMr: 136 + 8, irecvConsumed: 144 + 8,
    }
    NetV9 (160, 8) {
        name: 0 + 8, init: 8 + 8, devices: 16 + 8, getProperties: 24 + 8, listen: 32 + 8,
        connect: 40 + 8, accept: 48 + 8, regMr: 56 + 8, regMrDmaBuf: 64 + 8, deregMr: 72 + 8,
        isend: 80 + 8, irecv: 88 + 8, iflush: 96 + 8, test: 104 + 8, closeSend: 112 + 8,
        closeRecv: 120 + 8, closeListen: 128 + 8, getDeviceMr: 136 + 8, irecvConsumed: 144 + 8,
        makeVDevice: 152 + 8,
    }
    NetV10 (160, 8) {
        name: 0 + 8, init: 8 + 8, devices: 16 + 8, getProperties: 24 + 8, listen: 32 + 8,
        connect: 40 + 8, accept: 48 + 8, regMr: 56 + 8, regMrDmaBuf: 64 + 8, deregMr: 72 + 8,
        isend: 80 + 8, irecv: 88 + 8, iflush: 96 + 8, test: 104 + 8, closeSend: 112 + 8,
        closeRecv: 120 + 8, closeListen: 128 + 8, getDeviceMr: 136 + 8, irecvConsumed: 144 + 8,
        makeVDevice: 152 + 8,
    }
    NetV11 (176, 8) {
        name: 0 + 8, init: 8 + 8, devices: 16 + 8, getProperties: 24 + 8, listen: 32 + 8,
        connect: 40 + 8, accept: 48 + 8, regMr: 56 + 8, regMrDmaBuf: 64 + 8, deregMr: 72 + 8,
        isend: 80 + 8, irecv: 88 + 8, iflush: 96 + 8, test: 104 + 8, closeSend: 112 + 8,
        closeRecv: 120 + 8, closeListen: 128 + 8, getDeviceMr: 136 + 8, irecvConsumed: 144 + 8,
        makeVDevice: 152 + 8, finalize: 160 + 8, setNetAttr: 168 + 8,
    }
    NetV12 (176, 8) {
        name: 0 + 8, init: 8 + 8, devices: 16 + 8, getProperties: 24 + 8, listen: 32 + 8,
        connect: 40 + 8, accept: 48 + 8, regMr: 56 + 8, regMrDmaBuf: 64 + 8, deregMr: 72 + 8,
        isend: 80 + 8, irecv: 88 + 8, iflush: 96 + 8, test: 104 + 8, closeSend: 112 + 8,
        closeRecv: 120 + 8, closeListen: 128 + 8, getDeviceMr: 136 + 8, irecvConsumed: 144 + 8,
        makeVDevice: 152 + 8, finalize: 160 + 8, setNetAttr: 168 + 8,
    }
}
