//! Our jetties, and the peers' that we have imported.

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use weftlink_transport::{Atomic, Error, Result};

use super::library::Release;
use super::{Context, Handle, ReceiveQueue, abi, check};

pub(crate) struct Target(Handle<abi::TargetJetty>);

impl Target {
    pub(crate) fn import(
        context: &Arc<Context>,
        jetty_id: abi::JettyId,
        mut token: u32,
    ) -> io::Result<Arc<Self>> {
        let (calls, scheme) = (&context.library.calls, context.profile.scheme);
        let (trans_mode, tp_type) = (scheme.mode() as u32, scheme.path() as u32);
        let (policy, kind, flag) = (0, abi::TARGET_JETTY, abi::TOKEN_PLAIN_TEXT);
        let mut narrow = abi::RemoteJetty { jetty_id, trans_mode, policy, kind, flag, tp_type };
        let flag = [flag.into(), 0, 0];
        let mut wide = abi::RemoteJettyB081 { jetty_id, trans_mode, policy, kind, flag, tp_type };
        let remote: *mut c_void = match context.library.release {
            Release::V25 | Release::Commit00cc => (&raw mut narrow).cast(),
            Release::B081 => (&raw mut wide).cast(),
        };
        // SAFETY: the layout is the release's, and no flag makes the library read beyond it.
        let handle = unsafe {
            let import = || (calls.urma_import_jetty)(context.as_ptr(), remote, &mut token);
            Handle::new(context, import, calls.urma_unimport_jetty)
        };
        Ok(Arc::new(Self(handle?)))
    }
}

/// What a jetty is asked to do with a local buffer.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    Send,
    Read { remote: abi::Sge },
    Write { remote: abi::Sge, immediate: Option<u64> },
    Atomic { remote: abi::Sge, operation: Atomic },
}

pub(crate) struct Jetty {
    /// The fields are in the order in which they must go.
    bound: Option<Arc<Target>>,
    handle: Handle<abi::Jetty>,
    _receives: Arc<ReceiveQueue>,
    pub(crate) depth: usize,
    max_inline: u32,
}

impl Jetty {
    pub(crate) fn new(receives: &Arc<ReceiveQueue>, depth: usize) -> Result<Self> {
        let context = receives.context();
        let (calls, profile) = (&context.library.calls, &context.profile);
        let depth = depth.min(profile.max_send_depth);
        let multi_path = if profile.scheme.is_multi_path() { abi::JFS_MULTI_PATH } else { 0 };
        let mut config = abi::JettyCfg {
            flag: abi::JETTY_SHARE_JFR,
            jfs_cfg: abi::JfsCfg {
                depth: depth as u32,
                flag: multi_path | profile.unless_bonding(abi::JFS_LOCK_FREE),
                trans_mode: profile.scheme.mode() as u32,
                priority: profile.priority,
                max_sge: profile.max_sge,
                max_rsge: 1,
                max_inline_data: profile.max_inline,
                rnr_retry: abi::TYPICAL_RNR_RETRY,
                err_timeout: profile.ack_timeout,
                jfc: receives.completions.as_ptr(),
                user_ctx: 0,
            },
            shared_jfr: receives.as_ptr(),
            shared_jfc: receives.completions.as_ptr(),
            ..Default::default()
        };
        // SAFETY: the call is paired with its destructor, and both queues are kept.
        let handle = unsafe {
            let create = || (calls.urma_create_jetty)(context.as_ptr(), &mut config);
            Handle::new(context, create, calls.urma_delete_jetty)
        };
        let mut handle = handle.map_err(|cause| Error::system("create a URMA jetty", cause))?;
        handle.reaches_memory = true;
        let max_inline = profile.max_inline;
        Ok(Self { bound: None, handle, _receives: receives.clone(), depth, max_inline })
    }

    pub(crate) fn id(&self) -> abi::JettyId {
        // SAFETY: the jetty is alive.
        unsafe { (*self.handle.as_ptr()).jetty_id }
    }

    /// How events name it.
    pub(crate) fn address(&self) -> usize {
        self.handle.as_ptr() as usize
    }

    pub(crate) fn bind(&mut self, target: &Arc<Target>) -> io::Result<()> {
        let bind = self.handle.calls().urma_bind_jetty;
        // SAFETY: both are alive, and the target is kept.
        check(unsafe { bind(self.handle.as_ptr(), target.0.as_ptr()) })?;
        self.bound = Some(target.clone());
        Ok(())
    }

    /// Posts one request, whose completion carries `name`. Returns false if the queue is full.
    ///
    /// # Safety
    /// An RC jetty is bound. The target, the buffers and their segments stay valid until the
    /// request has completed or the jetty has gone.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        target: &Target,
        mut local: abi::Sge,
        mut work: Work,
        name: u64,
    ) -> io::Result<bool> {
        let mut request = abi::JfsWr {
            flag: abi::WR_COMPLETE_ENABLE,
            tjetty: target.0.as_ptr(),
            user_ctx: name,
            ..Default::default()
        };
        let (fits_inline, local) = (local.len <= self.max_inline, &raw mut local);
        let list = |sge| abi::Sg { sge, num_sge: 1 };
        let rw = |src, dst, notify_data| abi::RwWr { src, dst, target_hint: 0, notify_data };
        match &mut work {
            Work::Send => {
                request.opcode = abi::OPC_SEND;
                request.flag |= if fits_inline { abi::WR_INLINE } else { 0 };
                request.body.send = abi::SendWr { src: list(local), ..Default::default() };
            }
            Work::Read { remote } => {
                (request.opcode, request.body.rw) =
                    (abi::OPC_READ, rw(list(remote), list(local), 0));
            }
            Work::Write { remote, immediate } => {
                request.opcode = immediate.map_or(abi::OPC_WRITE, |_| abi::OPC_WRITE_IMM);
                request.body.rw = rw(list(local), list(remote), immediate.unwrap_or(0));
            }
            Work::Atomic { remote, operation: Atomic::FetchAdd(operand) } => {
                request.opcode = abi::OPC_FADD;
                request.body.faa = abi::FaaWr { dst: remote, src: local, operand: *operand };
            }
            Work::Atomic { remote, operation: Atomic::CompareSwap { expected, new } } => {
                request.opcode = abi::OPC_CAS;
                request.body.cas =
                    abi::CasWr { dst: remote, src: local, cmp_data: *expected, swap_data: *new };
            }
        }
        let post = self.handle.calls().urma_post_jetty_send_wr;
        // SAFETY: the caller's promise. The library copies the request.
        match unsafe { post(self.handle.as_ptr(), &mut request, &mut null_mut()) } {
            libc::ENOMEM | libc::EAGAIN => Ok(false),
            status => check(status).map(|()| true),
        }
    }

    /// Moves it to the error state. Its last completion is then `FLUSH_ERR_DONE`.
    pub(crate) fn stop(&mut self) -> io::Result<()> {
        let (mask, state) = (abi::ATTR_JETTY_STATE, abi::JETTY_STATE_ERROR);
        let mut change = abi::JettyAttr { mask, rx_threshold: 0, state };
        // SAFETY: the jetty is alive.
        check(unsafe { (self.handle.calls().urma_modify_jetty)(self.handle.as_ptr(), &mut change) })
    }

    /// Follows `FLUSH_ERR_DONE`. Returns the requests that the device never started.
    pub(crate) fn flush(&mut self) -> Vec<abi::Cr> {
        self.handle.reaches_memory = false;
        let (flush, mut records) =
            (self.handle.calls().urma_flush_jetty, vec![abi::Cr::default(); self.depth]);
        // SAFETY: the records have room for the whole queue, which is the most that it allows.
        let count = unsafe { flush(self.handle.as_ptr(), self.depth as i32, records.as_mut_ptr()) };
        records.truncate(count.max(0) as usize);
        records
    }
}

impl Drop for Jetty {
    fn drop(&mut self) {
        if self.bound.is_some() && self.handle.context.is_ours() {
            // SAFETY: it is alive and bound. If this fails, so does deleting it.
            unsafe { (self.handle.calls().urma_unbind_jetty)(self.handle.as_ptr()) };
        }
    }
}
