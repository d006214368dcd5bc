//! Each minute: deadlines, warnings, orphans, repair and scaling.

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), lambda_runtime::Error> {
    gpuslice_control::serve(gpuslice_control::sweep::handle).await
}
