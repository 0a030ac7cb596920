"""Nothing is written to cloud storage, and the script goes on."""

from mock_service import needs

BUCKET = """
        import fsspec
        from fsspec.implementations.memory import MemoryFileSystem

        class Bucket(MemoryFileSystem):
            protocol, root_marker = "gs", ""
            _strip_protocol = classmethod(lambda _, path: str(path).removeprefix("gs://").strip("/"))

        fsspec.register_implementation("gs", Bucket, clobber=True)
        release()
        Bucket(skip_instance_cache=True).pipe({"lab/last.ckpt": b"real", "lab/data": b"samples"})
        hold_uploads(tell, os.path.abspath("held"))
        before = {name: file.getvalue() for name, file in Bucket.store.items()}
        def is_as_before():
            return {name: file.getvalue() for name, file in Bucket.store.items()} == before
"""


@needs("boto3")
def test_s3_is_read_and_not_written(service):
    service.answers["GET /lab/data"] = b"samples"
    source = """
        import boto3, io

        s3 = boto3.client("s3", "us-east-1", endpoint_url=ADDRESS, aws_access_key_id="a", aws_secret_access_key="b")
        assert s3.get_object(Bucket="lab", Key="data")["Body"].read() == b"samples"
        s3.put_object(Bucket="lab", Key="last.pt", Body=b"toy")
        s3.upload_file("train.py", "lab", "last.pt")
        s3.upload_fileobj(io.BytesIO(bytes(20 << 20)), "lab", "large.pt")
        s3.delete_objects(Bucket="lab", Delete={"Objects": [{"Key": "data"}]})
    """
    assert service.run(source, AWS_EC2_METADATA_DISABLED="true") == ["cloud storage: a write to S3"]
    assert service.writes == []


def test_fsspec_reads_back_what_it_wrote(service):
    source = """
        bucket = fsspec.filesystem("gs")
        with fsspec.open("gs://lab/last.ckpt", "w") as file:
            file.write("toy")
        bucket.pipe("lab/out/draft", b"best")
        bucket.mv("lab/out/draft", "lab/out/best")
        bucket.put("train.py", "lab/out/")
        bucket.touch(path="lab/../../escaped")
        bucket.rm("lab/data")
        assert [bucket.cat(name) for name in ("lab/last.ckpt", "lab/out/best")] == [b"toy", b"best"]
        assert bucket.open(mode="rb", path="gs://lab/last.ckpt").read() == b"toy"
        assert sorted(bucket.ls("lab", detail=False)) == ["lab/data", "lab/last.ckpt", "lab/out"]
        assert bucket.find("lab/out") == bucket.glob("lab/out/*") == ["lab/out/best", "lab/out/train.py"]
        assert os.listdir("held") == ["gs"] and is_as_before()
    """
    assert service.run(BUCKET + source) == ["cloud storage: a write to gs://"]


def test_lightning_saves_to_a_bucket_and_loads_from_it(service):
    source = """
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel

        trainer = lightning.Trainer(default_root_dir="gs://lab", max_epochs=2, limit_train_batches=2, accelerator="cpu")
        trainer.fit(BoringModel())
        trainer.save_checkpoint("gs://lab/last.ckpt")
        trainer.test(ckpt_path="best")
        assert is_as_before()
    """
    assert service.run(BUCKET + source) == ["cloud storage: a write to gs://"]
