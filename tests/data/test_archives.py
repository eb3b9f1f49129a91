import errno
import random
import shutil
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from data_files import fill, labels_of, scanned, write, write_text

from regraft.errors import DataError, ImageError

FORMATS = ["zip", "tar", "gztar", "bztar", "xztar"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGRAFT_CACHE_DIR", str(tmp_path / "cache"))


def packed(folder, kind):
    return shutil.make_archive(str(folder), kind, folder)


def zipped(path, names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return path


@pytest.mark.parametrize("kind", FORMATS)
def test_an_archive_reads_like_its_folder_from_any_thread(tmp_path, kind):
    folder = write(
        tmp_path / "pets", *(f"{s}/{c}/{n}.jpg" for s in ("train", "test") for c in "aé" for n in range(30))
    )
    write(folder, "__MACOSX/train/a/0.jpg", "train/a/._0.jpg")
    table = scanned(packed(folder, kind))
    assert list(labels_of(table).items()) == list(labels_of(scanned(folder)).items())
    samples = random.Random(0).sample(list(table.samples) * 2, 240)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda sample: sample.source().decode(), samples)) == [s.name for s in samples]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_table_inside_an_archive_gives_the_labels(tmp_path, kind):
    folder = write(tmp_path / "pets", "top/images/1.jpg", "top/images/2.jpg")
    write_text(folder / "top/labels.csv", "id,label\n1,cat\n2,dog\n")
    assert scanned(packed(folder, kind)).classes == ("cat", "dog")


def test_a_download_of_archives_and_a_table_needs_no_unpacking(tmp_path):
    zipped(tmp_path / "train.zip", ["train/1.jpg", "train/2.jpg"])
    zipped(tmp_path / "test.zip", ["test/1.jpg"])
    write_text(tmp_path / "labels.csv", "id,label\n1,cat\n2,dog\n")
    table = scanned(tmp_path)
    assert ([sample.source() for sample in table.samples], table.unlabelled) == (
        [b"train/1.jpg", b"train/2.jpg"],
        1,
    )


def test_names_that_are_not_marked_as_unicode_keep_their_accents(tmp_path):
    path = zipped(tmp_path / "finder.zip", ["cafXX/1.jpg", "tea\\1.jpg"])
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))
    assert scanned(path).classes == ("café", "tea")


def test_nothing_is_written_for_names_that_climb_out(tmp_path):
    (tmp_path / "in").mkdir()
    table = scanned(zipped(tmp_path / "in/odd.zip", ["../a/1.jpg", "/b/1.jpg"]))
    assert [sample.source() for sample in table.samples] == [b"../a/1.jpg", b"/b/1.jpg"]
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["odd.zip"]


def test_links_in_a_tar_reach_only_its_own_members(tmp_path):
    write(tmp_path, "a/1.jpg")
    with tarfile.open(tmp_path / "links.tar", "w") as archive:
        archive.add(tmp_path / "a/1.jpg", "a/1.jpg")
        for name, target in (("b/1.jpg", "../a/1.jpg"), ("b/2.jpg", str(tmp_path / "a/1.jpg"))):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    assert [(s.name, s.source()) for s in scanned(tmp_path / "links.tar").samples] == [
        ("a/1.jpg", b"a/1.jpg"),
        ("b/1.jpg", b"a/1.jpg"),
    ]


def test_an_archive_that_expands_too_far_is_refused_by_its_header(tmp_path):
    member = tarfile.TarInfo("a/1.jpg")
    member.size = 1 << 30
    (tmp_path / "huge.tar").write_bytes(member.tobuf())
    with pytest.raises(DataError, match="expands to over 200 times"):
        scanned(tmp_path / "huge.tar")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_download_cut_short_is_called_damaged(tmp_path, kind):
    path = tmp_path / packed(fill(tmp_path / "pets", *"abcdefgh"), kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match="damaged"):
        scanned(path)


def test_one_damaged_member_is_one_unreadable_image(tmp_path):
    path = zipped(tmp_path / "pets.zip", ["a/1.jpg", "b/1.jpg"])
    path.write_bytes(path.read_bytes().replace(b"a/1.jpga/1.jpg", b"a/1.jpgXXXXXXX"))
    first, second = scanned(path).samples
    with pytest.raises(ImageError, match="CRC"):
        first.source()
    assert second.source() == b"b/1.jpg"


@pytest.mark.parametrize("fault", ["cannot be made", "full"])
def test_a_compressed_tar_is_read_without_the_cache_folder(tmp_path, monkeypatch, fault):
    path = packed(fill(tmp_path / "pets", "a", "b"), "gztar")
    if fault == "full":
        usage, opener = shutil.disk_usage(tmp_path), tempfile.TemporaryFile

        def full_in_the_cache(dir=None, **options):
            file = opener(dir=dir, **options)
            if dir == tmp_path / "cache":
                file.write = lambda content: len(content) if len(content) < 100 else no_room()
            return file

        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=100))
        monkeypatch.setattr(tempfile, "TemporaryFile", full_in_the_cache)
    else:
        write(tmp_path, "cache")
    assert all(sample.source().decode() == sample.name for sample in scanned(path).samples)


def no_room(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_no_room_anywhere_is_not_blamed_on_the_images(tmp_path, monkeypatch):
    table = scanned(packed(fill(tmp_path / "pets", "a", "b"), "gztar"))
    monkeypatch.setattr("regraft.data.cache.Spool.append", no_room)
    with pytest.raises(DataError, match=r"no room.*REGRAFT_CACHE_DIR") as caught:
        table.samples[0].source()
    assert not isinstance(caught.value, ImageError)
