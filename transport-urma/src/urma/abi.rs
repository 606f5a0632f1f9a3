//! liburma's types and constants.
//!
//! Each size and offset is what a C compiler gives for UMDK's headers, on x86-64 and on aarch64
//! alike, and is asserted. A type without a size belongs to the library, and only its start is
//! declared: the rest holds a `pthread_mutex_t`, whose size differs between the two.

use std::ffi::{c_char, c_int, c_void};

macro_rules! layouts {
    ($(
        $(#[$attribute:meta])*
        struct $name:ident $(= $size:literal)? { $($field:ident: $type:ty = $offset:literal,)* }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $type,)* }

        const _: () = {
            $(assert!(size_of::<$name>() == $size);)?
            $(assert!(std::mem::offset_of!($name, $field) == $offset);)*
        };

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: every field is made of numbers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

pub(crate) type Jfc = c_void;
pub(crate) type Jfr = c_void;
pub(crate) type TargetJetty = c_void;

// These are the same in every supported release.
layouts! {
    struct InitAttr = 16 {
        token: u64 = 0,
        uasid: u32 = 8,
    }
    struct Device {
        name: [c_char; 64] = 0,
        path: [c_char; 4096] = 64,
    }
    #[repr(align(8))]
    struct EidInfo = 24 {
        eid: [u8; 16] = 0,
        eid_index: u32 = 16,
    }
    /// The start of `urma_device_cap_t`.
    struct DeviceCap {
        feature: u32 = 0,
        _object_counts: [u32; 6] = 4,
        max_jfc_depth: u32 = 28,
        max_jfs_depth: u32 = 32,
        max_jfr_depth: u32 = 36,
        max_jfs_inline_len: u32 = 40,
        max_jfs_sge: u32 = 44,
        _other_sge_counts: [u32; 2] = 48,
        max_msg_size: u64 = 56,
        max_read_size: u32 = 64,
        max_write_size: u32 = 68,
        _atomic_sizes: [u32; 7] = 72,
        atomic_feat: u32 = 100,
        trans_mode: u16 = 104,
    }
    struct SlInfo = 8 {
        sl: u32 = 0,
        tp_type: u32 = 4,
    }
    struct PortAttr = 20 {
        max_mtu: u32 = 0,
        state: u32 = 4,
        active_width: u32 = 8,
        active_speed: u32 = 12,
        active_mtu: u32 = 16,
    }
    struct Context {
        dev: *mut Device = 0,
        ops: *mut c_void = 8,
        dev_fd: c_int = 16,
        async_fd: c_int = 20,
    }
    struct AsyncEvent = 32 {
        urma_ctx: *mut Context = 0,
        element: u64 = 8,
        event_type: u32 = 16,
        private: *mut c_void = 24,
    }
    /// The structure for the answer has the same layout.
    struct UserCtl = 16 {
        addr: u64 = 0,
        len: u32 = 8,
        opcode: u32 = 12,
    }
    struct Jfce {
        urma_ctx: *mut Context = 0,
        fd: c_int = 8,
    }
    struct JfcCfg = 32 {
        depth: u32 = 0,
        flag: u32 = 4,
        ceqn: u32 = 8,
        jfce: *mut Jfce = 16,
        user_ctx: u64 = 24,
    }
    struct JfrCfg = 48 {
        id: u32 = 0,
        depth: u32 = 4,
        flag: u32 = 8,
        trans_mode: u32 = 12,
        max_sge: u8 = 16,
        min_rnr_timer: u8 = 17,
        jfc: *mut Jfc = 24,
        token_value: u32 = 32,
        user_ctx: u64 = 40,
    }
    struct JfsCfg = 40 {
        depth: u32 = 0,
        flag: u32 = 4,
        trans_mode: u32 = 8,
        priority: u8 = 12,
        max_sge: u8 = 13,
        max_rsge: u8 = 14,
        max_inline_data: u32 = 16,
        rnr_retry: u8 = 20,
        err_timeout: u8 = 21,
        jfc: *mut Jfc = 24,
        user_ctx: u64 = 32,
    }
    struct JettyCfg = 80 {
        id: u32 = 0,
        flag: u32 = 4,
        jfs_cfg: JfsCfg = 8,
        shared_jfr: *mut Jfr = 48,
        shared_jfc: *mut Jfc = 56,
        jetty_grp: *mut c_void = 64,
        user_ctx: u64 = 72,
    }
    struct JettyAttr = 12 {
        mask: u32 = 0,
        rx_threshold: u32 = 4,
        state: u32 = 8,
    }
    #[repr(align(8))]
    struct JettyId = 24 {
        eid: [u8; 16] = 0,
        uasid: u32 = 16,
        id: u32 = 20,
    }
    struct Jetty {
        urma_ctx: *mut Context = 0,
        jetty_id: JettyId = 8,
    }
    /// The first three fields are the packed `urma_ubva_t`.
    struct Seg = 48 {
        eid: [u8; 16] = 0,
        uasid: u32 = 16,
        va: [u8; 8] = 20,
        len: u64 = 32,
        attr: u32 = 40,
        token_id: u32 = 44,
    }
    struct SegCfg = 48 {
        va: u64 = 0,
        len: u64 = 8,
        token_id: *mut c_void = 16,
        token_value: u32 = 24,
        flag: u32 = 28,
        user_ctx: u64 = 32,
        iova: u64 = 40,
    }
    struct TargetSeg {
        seg: Seg = 0,
    }
    struct Sge = 32 {
        addr: u64 = 0,
        len: u32 = 8,
        tseg: *mut TargetSeg = 16,
        user_tseg: *mut c_void = 24,
    }
    struct Sg = 16 {
        sge: *mut Sge = 0,
        num_sge: u32 = 8,
    }
    struct RwWr = 48 {
        src: Sg = 0,
        dst: Sg = 16,
        target_hint: u8 = 32,
        notify_data: u64 = 40,
    }
    struct SendWr = 40 {
        src: Sg = 0,
        target_hint: u8 = 16,
        imm_data: u64 = 24,
        tseg: *mut TargetSeg = 32,
    }
    struct CasWr = 32 {
        dst: *mut Sge = 0,
        src: *mut Sge = 8,
        cmp_data: u64 = 16,
        swap_data: u64 = 24,
    }
    struct FaaWr = 24 {
        dst: *mut Sge = 0,
        src: *mut Sge = 8,
        operand: u64 = 16,
    }
    struct JfsWr = 80 {
        opcode: u32 = 0,
        flag: u32 = 4,
        tjetty: *mut TargetJetty = 8,
        user_ctx: u64 = 16,
        body: WrBody = 24,
        next: *mut JfsWr = 72,
    }
    struct JfrWr = 32 {
        src: Sg = 0,
        user_ctx: u64 = 16,
        next: *mut JfrWr = 24,
    }
    struct Cr = 80 {
        status: u32 = 0,
        user_ctx: u64 = 8,
        opcode: u32 = 16,
        flag: u8 = 20,
        completion_len: u32 = 24,
        local_id: u32 = 28,
        remote_id: JettyId = 32,
        imm_data: u64 = 56,
        tpn: u32 = 64,
        user_data: usize = 72,
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union WrBody {
    pub(crate) rw: RwWr,
    pub(crate) send: SendWr,
    pub(crate) cas: CasWr,
    pub(crate) faa: FaaWr,
}

// These differ between releases.
layouts! {
    /// In v25.12.0 and 00cc16f1.
    struct RemoteJetty = 48 {
        jetty_id: JettyId = 0,
        trans_mode: u32 = 24,
        policy: u32 = 28,
        kind: u32 = 32,
        flag: u32 = 36,
        tp_type: u32 = 40,
    }
    struct RemoteJettyB081 = 72 {
        jetty_id: JettyId = 0,
        trans_mode: u32 = 24,
        policy: u32 = 28,
        kind: u32 = 32,
        flag: [u64; 3] = 40,
        tp_type: u32 = 64,
    }
    struct DeviceAttrV25 = 368 {
        guid: [u8; 16] = 0,
        dev_cap: DeviceCap = 16,
        _unused: [u32; 16] = 128,
        port_cnt: u8 = 192,
        port_attr: [PortAttr; 8] = 196,
        _reserved_jetty_ids: [u32; 2] = 356,
    }
    struct DeviceAttrB081 = 488 {
        guid: [u8; 16] = 0,
        dev_cap: DeviceCap = 16,
        _unused: [u32; 9] = 128,
        rm_tp_cap: u32 = 164,
        rc_tp_cap: u32 = 168,
        _unreliable: [u32; 2] = 172,
        priority_info: [SlInfo; 16] = 180,
        _padding: u32 = 308,
        port_cnt: u8 = 312,
        port_attr: [PortAttr; 8] = 316,
        _reserved_jetty_ids: [u32; 2] = 476,
    }
    struct DeviceAttr00cc = 496 {
        guid: [u8; 16] = 0,
        dev_cap: DeviceCap = 16,
        _unused: [u32; 11] = 128,
        rm_tp_cap: u32 = 172,
        rc_tp_cap: u32 = 176,
        _unreliable: [u32; 2] = 180,
        priority_info: [SlInfo; 16] = 188,
        _padding: u32 = 316,
        port_cnt: u8 = 320,
        port_attr: [PortAttr; 8] = 324,
        _reserved_jetty_ids: [u32; 2] = 484,
    }
}

pub(crate) const TM_RM: u32 = 1;
pub(crate) const TM_RC: u32 = 2;
/// As a capability, each is the bit of this number.
pub(crate) const RTP: u32 = 0;
pub(crate) const CTP: u32 = 1;
pub(crate) const MAX_PRIORITY: u8 = 15;
pub(crate) const PORT_ACTIVE: u32 = 4;
pub(crate) const PORT_ACTIVE_DEFER: u32 = 5;
pub(crate) const FEATURE_CTP: u32 = 1 << 18;
pub(crate) const ATOMIC_CAS_AND_FADD: u32 = 1 | 1 << 2;

/// An opcode of the bonding provider, from B081 on, and a `bondp_set_bonding_mode_in_t` for it.
pub(crate) const SET_BONDING_MODE: u32 = 7;
pub(crate) const BONDING_STANDALONE_BY_DIE: [u32; 2] = [0, 0];

pub(crate) const TOKEN_PLAIN_TEXT: u32 = 1;
pub(crate) const JFC_LOCK_FREE: u32 = 1;
pub(crate) const JFR_LOCK_FREE: u32 = 1 << 4;
pub(crate) const JFS_LOCK_FREE: u32 = 1;
pub(crate) const JFS_MULTI_PATH: u32 = 1 << 11;
pub(crate) const JETTY_SHARE_JFR: u32 = 1;
pub(crate) const TARGET_JETTY: u32 = 1;
pub(crate) const ATTR_JETTY_STATE: u32 = 2;
pub(crate) const JETTY_STATE_ERROR: u32 = 3;
pub(crate) const TYPICAL_MIN_RNR_TIMER: u8 = 12;
pub(crate) const TYPICAL_RNR_RETRY: u8 = 7;
pub(crate) const TYPICAL_ERR_TIMEOUT: u8 = 17;

pub(crate) const ACCESS_LOCAL_ONLY: u32 = 1;
pub(crate) const ACCESS_READ: u32 = 2;
pub(crate) const ACCESS_WRITE: u32 = 4;
pub(crate) const ACCESS_ATOMIC: u32 = 8;
pub(crate) const SEG_ACCESS_SHIFT: u32 = 5;
pub(crate) const IMPORT_ACCESS_SHIFT: u32 = 1;
/// The next bit of a segment's `attr` makes 00cc16f1 read on past the structure.
pub(crate) const SEG_ATTR_MASK: u32 = (1 << 14) - 1;

pub(crate) const OPC_WRITE: u32 = 0;
pub(crate) const OPC_WRITE_IMM: u32 = 1;
pub(crate) const OPC_READ: u32 = 16;
pub(crate) const OPC_CAS: u32 = 32;
pub(crate) const OPC_FADD: u32 = 34;
pub(crate) const OPC_SEND: u32 = 64;
pub(crate) const WR_COMPLETE_ENABLE: u32 = 1 << 5;
pub(crate) const WR_INLINE: u32 = 1 << 6;

pub(crate) const CR_IS_RECEIVE: u8 = 1;
pub(crate) const CR_OPC_SEND: u32 = 0;
pub(crate) const CR_OPC_WRITE_WITH_IMM: u32 = 3;
pub(crate) const CR_SUCCESS: u32 = 0;
pub(crate) const CR_REM_ACCESS_ABORT_ERR: u32 = 8;
pub(crate) const CR_ACK_TIMEOUT_ERR: u32 = 9;
pub(crate) const CR_WR_FLUSH_ERR: u32 = 11;
pub(crate) const CR_WR_SUSPEND_DONE: u32 = 12;
pub(crate) const CR_WR_FLUSH_ERR_DONE: u32 = 13;
pub(crate) const CR_WR_UNHANDLED: u32 = 14;

pub(crate) const EVENT_JFC_ERR: u32 = 0;
pub(crate) const EVENT_JFR_ERR: u32 = 2;
pub(crate) const EVENT_JETTY_ERR: u32 = 4;
pub(crate) const EVENT_PORT_DOWN: u32 = 8;
pub(crate) const EVENT_DEV_FATAL: u32 = 9;
pub(crate) const EVENT_EID_CHANGE: u32 = 10;
pub(crate) const EVENT_ELR_ERR: u32 = 11;

/// A completion's status, by the name that UMDK's guides use.
pub(crate) fn status_name(status: u32) -> String {
    const NAMES: [&str; 17] = [
        "SUCCESS",
        "UNSUPPORTED_OPCODE_ERR",
        "LOC_LEN_ERR",
        "LOC_OPERATION_ERR",
        "LOC_ACCESS_ERR",
        "REM_RESP_LEN_ERR",
        "REM_UNSUPPORTED_REQ_ERR",
        "REM_OPERATION_ERR",
        "REM_ACCESS_ABORT_ERR",
        "ACK_TIMEOUT_ERR",
        "RNR_RETRY_CNT_EXC_ERR",
        "WR_FLUSH_ERR",
        "WR_SUSPEND_DONE",
        "WR_FLUSH_ERR_DONE",
        "WR_UNHANDLED",
        "LOC_DATA_POISON",
        "REM_DATA_POISON",
    ];
    NAMES.get(status as usize).map_or(format!("status {status}"), |name| format!("URMA_CR_{name}"))
}
