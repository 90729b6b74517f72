import pytest
from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.definition import Case, get_definition
from .hopper_helpers import *
from .hopper_helpers import hopper_fixture
F=get_definition("gemm", "mm").formats(SMALL_HOPPER)
@pytest.mark.parametrize("f,cfg,o",[("bf16-int4",dict(tokens=16,rows=64,step=256,splits=2,look=3,ahead=2),{"has_zeros":True}),("bf16-mxfp4",dict(tokens=256,rows=64,step=64,splits=1,early=1,words=1),{}),("bf16-nvfp4",dict(tokens=64,rows=128,step=128,splits=1,early=1,groups=4,look=2),{"swizzled":"b"}),("fp16-int4",dict(tokens=32,rows=64,step=128,splits=1),{"block_k":48})])
def test_mm(hopper,f,cfg,o):
    (r,)=check_launches(spec_of("gluon_mm_"+f[5:]),F[f],Case(dict(M=cfg['tokens']+3,N=300,K=800,**o)),[cfg],device="cpu")
    assert r.status=="passed",r.reason
@pytest.mark.parametrize("k,M",[("gluon_mm_int8",130),("gluon_mm_int8_stream",5)])
def test_i8(hopper,k,M):
    (r,)=check_launches(spec_of(k),F["int8"],Case(dict(M=M,N=304,K=800)),[None if M<9 else dict(groups=2,pieces=2,width=128,held=1)],device="cpu")
    assert r.status=="passed",r.reason
@pytest.mark.parametrize("f,cfg,o",[("int4",dict(tokens=8,rows=64,step=256,sort=0),{}),("mxfp4",dict(tokens=64,rows=128,step=128,narrow=16,early=1),dict(interleaved=True,bias="bf16")),("nvfp4",dict(tokens=16,rows=64,step=256),{})])
def test_moe(hopper,f,cfg,o):
    s=spec_of(f"gluon_sm90_{f}_moe_apply")
    (r,)=check_launches(s,next(iter(s.format_signatures)),Case(dict(tokens=3 if f=="int4" else 35,num_experts=4,top_k=2,hidden_size=384,intermediate_size=128 if f=="int4" else 160,weight_dtype=f,**o)),[cfg],device="cpu")
    assert r.status=="passed",r.reason
