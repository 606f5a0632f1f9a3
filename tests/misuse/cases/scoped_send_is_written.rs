fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut buffer = [0u8; 8];
    world.scope(|scope| {
        std::mem::forget(scope.send(&buffer, 0, 0)?);
        #[cfg(misuse)]
        buffer.fill(1);
        Ok(())
    })?;
    buffer.fill(1);
    Ok(())
}
